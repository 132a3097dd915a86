"""Write the objects that a release can store, and their results, for later releases to load.

Run it with that release installed: `python -m tests.compatibility.create_fixtures OUTPUT_DIRECTORY`.
"""

import re
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch

import minigrad as mg

MANUAL_PAGES = ["README.md", "docs/ops.md", "docs/fuse.md", "docs/training.md", "docs/onnx.md"]
FUNCTION_NAMES = """abs clamp embedding fuse gather gather_nd gather_reduce gather_rows index_add index_select maximum
minimum relu sapply scatter_add scatter_nd scatter_rows select_argmax sign slice_rows split_rows where""".split()
INDEX = torch.tensor([[1, 1, 4], [0, 5, 2]])
GRAPH = """<ir_version: 10, opset_import: ["" : 18]> graph (int64[B, 3] ids) => (float[B, 3, 4] y) {
    rows = Gather(table, ids)
    scale = Constant<value = float {0.5}>()
    scaled = Mul(rows, scale)
    product = MatMul(scaled, weight)
    biased = Add(product, forward)
    y = Relu(biased)
}"""


def create_onnx_module():
    """`head.weight` becomes a nested parameter. `forward` cannot be an attribute, so it is held under another name."""
    proto = onnx.parser.parse_model(GRAPH)
    proto.graph.node[3].input[1] = "head.weight"
    for name, shape in {"table": (6, 4), "head.weight": (4, 4), "forward": (4,)}.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(torch.randn(shape).numpy(), name))
    return mg.load_onnx(proto)


def create_buffer(prioritized):
    return mg.ReplayBuffer(8, {"obs": ((3,), torch.float16), "act": ((), torch.int64)}, "cpu", prioritized=prioritized)


def create_stateful_objects():
    return {
        "embedding": torch.nn.Sequential(mg.nn.Embedding(6, 4, padding_idx=2), mg.nn.ReLU()),
        "embedding_bag": mg.nn.EmbeddingBag(6, 4, mode="max"),
        "onnx": create_onnx_module(),
        "onnx_float64": create_onnx_module().double(),
        "captured_module": mg.capture(mg.nn.Embedding(6, 4)),
        "buffer": create_buffer(prioritized=False),
        "prioritized_buffer": create_buffer(prioritized=True),
    }


def compute_result(stored):
    """Use a stored object, and return tensors that depend on all its state."""
    if isinstance(stored, mg.IndexPlan):
        return mg.gather_rows(torch.arange(6), stored)
    if isinstance(stored, mg.ReplayBuffer):
        stored.add(obs=torch.ones(1, 3, dtype=torch.float16), act=torch.tensor([-1]))  # shows the write cursor
        return stored[torch.arange(len(stored))], stored.sample_with_weights(5, generator=torch.manual_seed(1))
    return stored(INDEX).detach()


def write_fixtures(directory):
    torch.manual_seed(0)
    stateful = create_stateful_objects()
    for name in ("buffer", "prioritized_buffer"):
        for _ in range(2):
            stateful[name].add(obs=torch.randn(5, 3).half(), act=torch.randint(9, (5,)))
    stateful["prioritized_buffer"].update_priorities(torch.arange(8), torch.from_numpy(np.arange(1, 9, dtype="f")))
    objects = stateful | {
        "plan": mg.IndexPlan(INDEX, 6),
        "captured_function": mg.capture(torch.cosh),
        "partial_function": partial(mg.clamp, min=1, max=4),
    }
    torch.save({name: value.state_dict() for name, value in stateful.items()}, directory / "state_dicts.pt")
    torch.save(objects, directory / "objects.pt")
    torch.save({name: getattr(mg, name) for name in FUNCTION_NAMES}, directory / "functions.pt")
    torch.save({name: compute_result(value) for name, value in objects.items()}, directory / "results.pt")
    schemas = [str(schema) for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("minigrad::")]
    (directory / "schemas.txt").write_text("\n".join(sorted(schemas)) + "\n")
    (directory / "manual").mkdir(exist_ok=True)
    for page in MANUAL_PAGES:
        text = (Path(mg.__file__).parents[1] / page).read_text(encoding="utf-8")
        examples = re.findall(r"^```python\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
        (directory / "manual" / f"{Path(page).stem.lower()}.txt").write_text("\n".join(examples), encoding="utf-8")


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]))
