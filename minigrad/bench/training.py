"""Time unchanged PyTorch programs with and without `mg.accelerate()`, and `mg.nn` against `torch.nn`.

    python scripts/bench_accelerate.py [steps] [calls] [modules] [--only TEXT] [--warm]

Needs a GPU; `steps` also needs torch-geometric and transformers.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import minigrad as mg
from minigrad.bench.harness import measure_run
from minigrad.bench.inputs import draw_index

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DETERMINISM_STEP_COUNT = 100
ROUND_COUNT, ROUND_SECONDS = 21, 0.04

Program = tuple[nn.Module, Callable[[int], Tensor]]  # a model, and its loss at a step
ModuleAndInputs = tuple[nn.Module, tuple[Tensor, ...]]


def build_graph_network(name: str, distribution: str, node_count: int, edge_count: int) -> Program:
    """Three layers on a graph the size of ogbn-arxiv, whose sources and destinations follow `distribution`."""
    from torch_geometric.nn import models  # type: ignore[import-untyped]

    model = getattr(models, name)(128, 128, 3, 40).to(DEVICE)
    x, labels = torch.randn(node_count, 128, device=DEVICE), torch.randint(40, (node_count,), device=DEVICE)
    edge_index = torch.stack([draw_index(distribution, edge_count, node_count, DEVICE) for _ in range(2)])
    return model, lambda _: F.cross_entropy(model(x, edge_index), labels)


def build_recommender(distribution: str, batch_size: int) -> Program:
    """Matrix factorization with biases, at the size of MovieLens 25M."""
    sizes = 162_541, 59_047
    shapes = [(size, 64) for size in sizes] + [(size,) for size in sizes]
    model = nn.ParameterList(0.1 * torch.randn(shape, device=DEVICE) for shape in shapes)
    ids = [draw_index(distribution, 8 * batch_size, size, DEVICE).view(8, batch_size) for size in sizes]
    ratings = torch.randn(8, batch_size, device=DEVICE)

    def compute_loss(step: int) -> Tensor:
        (users, items, user_bias, item_bias), (user, item) = model, (column[step % 8] for column in ids)
        return F.mse_loss((users[user] * items[item]).sum(1) + user_bias[user] + item_bias[item], ratings[step % 8])

    return model, compute_loss


def build_bert(batch_size: int) -> Program:
    """BERT base, classifying sequences of 128 tokens under bfloat16 autocast."""
    from transformers import BertConfig, BertForSequenceClassification

    with DEVICE:
        model = BertForSequenceClassification(BertConfig())
    tokens = draw_index("zipf", batch_size * 128, model.config.vocab_size, DEVICE).view(batch_size, 128)
    labels = torch.randint(2, (batch_size,), device=DEVICE)
    return model, torch.autocast(DEVICE.type, torch.bfloat16)(lambda _: model(input_ids=tokens, labels=labels).loss)


# Each program's builder, and whether to check that its training is deterministic.
STEPS: dict[str, tuple[Callable[[], Program], bool]] = {
    "GCN, 1,166,243 zipf edges": (partial(build_graph_network, "GCN", "zipf", 169_343, 1_166_243), True),
    "GraphSAGE, 1,166,243 zipf edges": (partial(build_graph_network, "GraphSAGE", "zipf", 169_343, 1_166_243), True),
    "recommender, 65,536 zipf ids": (partial(build_recommender, "zipf", 65_536), True),
    "BERT, 32 x 128": (partial(build_bert, 32), False),
    "GCN, 1,166,243 uniform edges": (partial(build_graph_network, "GCN", "uniform", 169_343, 1_166_243), False),
    "recommender, 65,536 uniform ids": (partial(build_recommender, "uniform", 65_536), False),
    "GCN, 10,556 zipf edges": (partial(build_graph_network, "GCN", "zipf", 2708, 10_556), False),
    "GraphSAGE, 10,556 zipf edges": (partial(build_graph_network, "GraphSAGE", "zipf", 2708, 10_556), False),
    "recommender, 1,024 zipf ids": (partial(build_recommender, "zipf", 1024), False),
}
CONTEXTS = nullcontext, mg.accelerate


def create_trainer(build: Callable[[], Program]) -> tuple[Program, Callable[[int], float]]:
    """Return a new program, and a function that trains it for `step_count` steps and returns the seconds per step."""
    torch.manual_seed(0)
    model, loss = build()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)

    def train(step_count: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for step in range(step_count):
            optimizer.zero_grad()
            loss(step).backward()
            optimizer.step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / step_count

    return (model, loss), train


def check_gradients(name: str, model: nn.Module, loss: Callable[[int], Tensor]) -> None:
    gradients = []
    for context in CONTEXTS:
        torch.manual_seed(0)
        with context():
            gradients.append(torch.cat([g.flatten() for g in torch.autograd.grad(loss(0), list(model.parameters()))]))
    error = (gradients[1] - gradients[0]).norm() / gradients[0].norm()
    if not error < 1e-3:
        raise AssertionError(f"{name}: the relative error of the accelerated gradients is {error:.2g}")


def check_determinism(build: Callable[[], Program], context: Callable[[], Any]) -> str:
    """Return "yes" if two training runs end with bitwise identical, finite weights."""
    final_weights = []
    for _ in range(2):
        (model, _), train = create_trainer(build)
        with context():
            train(DETERMINISM_STEP_COUNT)
        final_weights.append(nn.utils.parameters_to_vector(model.parameters()))
    return "yes" if torch.equal(*final_weights) and final_weights[0].isfinite().all() else "no"


def time_steps(name: str, check_only: bool) -> list[str]:
    build, checks_determinism = STEPS[name]
    program, train = create_trainer(build)
    check_gradients(name, *program)
    if check_only:
        return []
    train(2)
    step_count = max(round(ROUND_SECONDS / train(1)), 3)
    seconds: list[list[float]] = [[], []]
    peak_megabytes = [0.0, 0.0]
    for round_index in range(ROUND_COUNT):  # alternate the order, so that drift affects both equally
        for i in (round_index % 2, 1 - round_index % 2):
            torch.cuda.reset_peak_memory_stats()
            with CONTEXTS[i]():
                seconds[i].append(train(step_count))
            peak_megabytes[i] = torch.cuda.max_memory_allocated() / 1e6
    torch_time, minigrad_time = (1e3 * statistics.median(times) for times in seconds)
    determinism = " / ".join(check_determinism(build, context) for context in CONTEXTS) if checks_determinism else ""
    return [
        f"{torch_time:.2f}",
        f"{minigrad_time:.2f}",
        f"{torch_time / minigrad_time:.2f}x",
        f"{peak_megabytes[0]:,.0f} / {peak_megabytes[1]:,.0f}",
        determinism,
    ]


CALLS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "x[index]": lambda x, index, rows: x[index],
    "index_select": lambda x, index, rows: x.index_select(0, index),
    "x[index] = rows": lambda x, index, rows: x.index_put_((index,), rows),
    "index_add_": lambda x, index, rows: x.index_add_(0, index, rows),
    "index_put_, accumulating": lambda x, index, rows: x.index_put_((index,), rows, accumulate=True),
    "x + 1": lambda x, index, rows: x + 1,
}


def time_calls(name: str, check_only: bool) -> list[str]:
    """Return the wall time of a call on 64 x 16 values, without and with `accelerate`."""
    x, index, rows = torch.ones(64, 16, device=DEVICE), torch.randperm(64, device=DEVICE), torch.ones(64, 16).to(DEVICE)
    results, times = [], []
    for context in CONTEXTS:
        with context():
            results.append(CALLS[name](x.clone(), index, rows))
            times.append(f"{measure_run(partial(CALLS[name], x.clone(), index, rows), DEVICE).wall_us:.1f}")
    torch.testing.assert_close(*results)
    return times


def build_embedding(namespace: Any, count: int, row_count: int, width: int, dtype: torch.dtype) -> ModuleAndInputs:
    module = namespace.Embedding(row_count, width, device=DEVICE, dtype=dtype)
    return module, (draw_index("zipf", count, row_count, DEVICE),)


def build_embedding_bag(namespace: Any, mode: str, distribution: str, count: int, bag_count: int) -> ModuleAndInputs:
    """Bags of random lengths from a table of 1M x 64."""
    offsets = F.pad(torch.randint(count, (bag_count - 1,), device=DEVICE).sort().values, (1, 0))
    module = namespace.EmbeddingBag(2**20, 64, mode=mode, device=DEVICE)
    return module, (draw_index(distribution, count, 2**20, DEVICE), offsets)


def build_relu(namespace: Any, count: int) -> ModuleAndInputs:
    return namespace.ReLU(), (torch.randn(count, device=DEVICE, requires_grad=True),)


MODULES: dict[str, tuple[Any, ...]] = {
    "Embedding, 64K zipf of 50,257 x 768 bf16": (build_embedding, 2**16, 50_257, 768, torch.bfloat16),
    "Embedding, 1M zipf of 1M x 64": (build_embedding, 2**20, 2**20, 64, torch.float32),
    "Embedding, 256 zipf of 1,000 x 64": (build_embedding, 256, 1000, 64, torch.float32),
    **{
        f"EmbeddingBag {mode}, 1M zipf in 32K bags": (build_embedding_bag, mode, "zipf", 2**20, 2**15)
        for mode in ("sum", "mean", "max")
    },
    "EmbeddingBag sum, 1M uniform in 32K bags": (build_embedding_bag, "sum", "uniform", 2**20, 2**15),
    "EmbeddingBag sum, 1M zipf in 256K bags": (build_embedding_bag, "sum", "zipf", 2**20, 2**18),
    "EmbeddingBag sum, 1M zipf in 64 bags": (build_embedding_bag, "sum", "zipf", 2**20, 64),
    "EmbeddingBag sum, 4K zipf in 128 bags": (build_embedding_bag, "sum", "zipf", 2**12, 2**7),
    "ReLU, 64M": (build_relu, 2**26),
    "ReLU, 64K": (build_relu, 2**16),
}


def time_modules(name: str, check_only: bool) -> list[str]:
    build, *sizes = MODULES[name]
    runs, results = [], []
    for namespace in (nn, mg.nn):
        torch.manual_seed(0)
        module, inputs = build(namespace, *sizes)
        forward, leaf = partial(module, *inputs), next(module.parameters(), inputs[0])
        grad_output = torch.randn_like(forward())
        runs.append((forward, lambda fn=forward, x=leaf, grad=grad_output: torch.autograd.grad(fn(), x, grad)[0]))
        results.append([run().float() for run in runs[-1]])
    for expected, actual in zip(*results, strict=True):
        if not (actual - expected).norm() <= expected.norm() * max(torch.finfo(leaf.dtype).eps, 1e-4):
            raise AssertionError(f"{name}: the results of mg.nn and torch.nn differ")
    del results
    if check_only:
        return []
    forward_timings, training_timings = ([measure_run(pair[i], DEVICE) for pair in runs] for i in range(2))
    return [
        *(
            f"{torch_time.wall_us:,.0f} / {minigrad_time.wall_us:,.0f}"
            for torch_time, minigrad_time in (forward_timings, training_timings)
        ),
        f"{training_timings[0].wall_us / training_timings[1].wall_us:.2f}x",
        " / ".join(f"{(timing.peak_bytes or 0) / 1e6:,.0f}" for timing in training_timings),
    ]


# Where a cell has two figures, PyTorch's comes first.
TABLES: dict[str, tuple[Iterable[str], Callable[[str, bool], list[str]], list[str]]] = {
    "steps": (
        STEPS,
        time_steps,
        ["PyTorch ms", "Accelerated ms", "Speed-up", "Peak MB", "100 steps are deterministic"],
    ),
    "calls": (CALLS, time_calls, ["PyTorch us", "Accelerated us"]),
    "modules": (MODULES, time_modules, ["Forward us", "With backward us", "Speed-up", "Peak MB"]),
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Time accelerate() and minigrad.nn against PyTorch.")
    parser.add_argument("tables", nargs="*", choices=TABLES, help="default: all")
    parser.add_argument("--only", default="", help="run only the cases whose names contain this")
    parser.add_argument("--warm", action="store_true", help="only check the results, which compiles the kernels")
    args = parser.parse_args(argv)
    if DEVICE.type != "cuda":
        parser.error("this benchmark needs a GPU")
    for table in args.tables or TABLES:
        cases, run, columns = TABLES[table]
        print(f"\n| Case | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
        for name in cases:
            if args.only in name:
                print(f"| {name} | {' | '.join(run(name, args.warm))} |", flush=True)


if __name__ == "__main__":
    main()
