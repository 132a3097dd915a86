"""PyTorch's own samples and error inputs for each op that minigrad mirrors, and `opcheck` for each registered op."""

import pytest
import torch

import minigrad as mg
from minigrad.core.router import force_reference
from minigrad.embeddings import embedding_bag
from minigrad.kernels.runtime.index_errors import INTERPRETED
from tests.minigrad.samples import RUN_ALL_SAMPLES, compare_on_sample, get_op_infos, load_samples

pytestmark = [pytest.mark.kernels, pytest.mark.filterwarnings("ignore")]


def narrow(x, dim, start, length):
    """`slice_rows` takes neither a start from the end nor an empty range."""
    start, size = int(start), x.shape[dim] if -x.ndim <= dim < x.ndim else 0
    start += size * (-size <= start < 0)
    return mg.slice_rows(x, start, length, dim) if length else mg.split_rows(x, [start, 0, size - start], dim)[1]


def where(x, condition, other):
    return mg.where(condition, x, other)


MINIGRAD_OPS = {
    **{name: getattr(mg, name) for name in ("index_select", "index_add", "gather", "scatter_add")},
    **{name: getattr(mg, name) for name in ("minimum", "maximum", "abs", "sign", "clamp")},
    "clamp_min": mg.clamp,
    "clamp_max": lambda x, bound: mg.clamp(x, max=bound),
    "nn.functional.relu": mg.relu,
    "where": where,
    "nn.functional.embedding": lambda weight, index, **options: mg.embedding(index, weight, **options),
    "nn.functional.embedding_bag": lambda weight, index, **options: embedding_bag(index, weight, **options),
    "narrow": narrow,
    "split_with_sizes": mg.split_rows,
    "split.list_args": mg.split_rows,
}


def assert_sample_matches(name, minigrad_op, sample):
    def torch_op(x, *args, sparse=False, max_norm=None, **options):  # PyTorch has fewer sparse forms than minigrad
        if max_norm is not None:  # a 16-bit table holds its rescaled rows rounded
            torch.embedding_renorm_(x.detach(), args[0].reshape(-1), max_norm, options.get("norm_type", 2.0))
            x.detach().copy_(x.detach().to(sample.input.dtype))
        return get_op_infos()[name].op(x, *args, **options)

    # PyTorch's CPU bags count frequencies wrongly, and `sign` is outside the graph on purpose.
    is_miscounted = name.endswith("bag") and sample.kwargs.get("scale_grad_by_freq")
    compare_on_sample(minigrad_op, torch_op, sample, requires_grad=name != "sign" and not is_miscounted)


@pytest.mark.parametrize("name", MINIGRAD_OPS)
def test_samples(name, device):
    on_kernels = INTERPRETED or device.type == "cuda"
    dtype_count, sample_count = (None, None) if RUN_ALL_SAMPLES or not on_kernels else (1, 2) if INTERPRETED else (3, 2)
    for dtype_samples in load_samples(name, device, dtype_count):
        for sample in dtype_samples[:sample_count]:
            assert_sample_matches(name, MINIGRAD_OPS[name], sample)


@pytest.mark.parametrize("name", MINIGRAD_OPS)
def test_samples_on_the_composite_reference(name, device):
    """This is the implementation under `torch.func`, and for `mg.reference` on a GPU."""
    if INTERPRETED:
        pytest.skip("runs no kernel")
    for dtype_samples in load_samples(name, device):
        for sample in dtype_samples[: None if RUN_ALL_SAMPLES else 4]:
            with force_reference(), torch.autograd.forward_ad.dual_level():
                assert_sample_matches(name, MINIGRAD_OPS[name], sample)


@pytest.mark.parametrize("name", MINIGRAD_OPS)
def test_error_inputs(name, device):
    info = get_op_infos()[name]
    for case in info.error_inputs(str(device)) if info.error_inputs_func else ():
        sample = case.sample_input
        tensors = sum(map(torch.is_tensor, (sample.input, *sample.args)))
        takes_number = hasattr(info, "supports_rhs_python_scalar") and tensors == 1  # valid in minigrad
        is_adapter_error = name == "narrow" and tensors == 2
        if "out" not in sample.kwargs and not takes_number and not is_adapter_error:
            with mg.checked(), pytest.raises((IndexError, TypeError, ValueError, RuntimeError)) as caught:
                MINIGRAD_OPS[name](sample.input, *sample.args, **sample.kwargs)
            op = {"narrow": "s..it|slice"}.get(name, name.removeprefix("nn.functional.").split(".")[0][:5])
            assert caught.match(rf"^({op})\w*: "), sample


def create_registered_op_calls(device):
    x, y = (torch.randn(3, 2, dtype=torch.float64, device=device, requires_grad=True) for _ in range(2))
    i, weight = torch.tensor([1, 0, 1], device=device), y[:, 0].detach().requires_grad_()
    edges, offsets = (i, 1 - i, *[None] * 5, False), torch.tensor([0, 1], device=device)
    primitives = {
        "gather": [(x, i, None, "gather_rows", 0, -1), (x, i[:, None], None, "gather_nd", 1, -1)],
        "scatter": [
            (x, y, i, None, [3, 2], "scatter_rows", 0, "max"),
            (None, y, i, None, [4, 2], "embedding", 0, "add"),
        ],
        "propagate": [(x, weight, *edges, 4, "add"), (x, None, *edges, 4, "max")],
        "edge_dot": [(x, y, *edges)],
        "pool": [(x, weight, i, offsets, 2, -1, "add"), (x.detach(), None, i.int(), offsets, 2, 0, "argmax")],
    }
    return {
        **primitives,
        **{f"{name}_checked": calls[:1] for name, calls in primitives.items()},
        "checked_index": [(i.int(), "gather_rows", [0], [3])],
        "divide_gradient": [(x, i + 1)],
        # opcheck cannot compare sparse gradients, so these inputs need none.
        "sparse_embedding": [(x.detach(), i, -1, False)],
        "sparse_gradient": [(y.detach(), i, 3, 0, True)],
    }


@pytest.mark.parametrize("name", create_registered_op_calls("cpu"))
def test_opcheck(name, device):
    # The checks that compile do not depend on the kernels, and take the interpreter long.
    options = {"test_utils": ("test_schema", "test_faketensor")} if INTERPRETED and not RUN_ALL_SAMPLES else {}
    for args in create_registered_op_calls(device)[name]:
        assert set(torch.library.opcheck(getattr(torch.ops.minigrad, name).default, args, **options).values()) == {
            "SUCCESS"
        }


def test_opcheck_covers_every_registered_op():
    assert mg.onnx_frontend
    names = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("minigrad::")}
    names -= {name for name in names if name.startswith("minigrad::test_")}  # from `core/test_primitive.py`
    assert names == {f"minigrad::{name}" for name in create_registered_op_calls("cpu")}
