"""Generated expressions against eager PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import minigrad as mg
from tests.minigrad.fusion.checks import check_fuse, check_sapply, create_normal

pytestmark = pytest.mark.kernels

UNARY = ["-{}", "mg.relu({})", "{}.tanh()", "F.gelu({})", "{}.clamp(-0.5, 0.7)", "{}.square()", "(1.5 - {})"]
BINARY = [
    "({} + {})",
    "({} * {})",
    "torch.maximum({}, {})",
    "({} / (2 + {}.abs()))",
    "torch.where({0} > 0.1, {0}, {1})",
]
ROW_REDUCTIONS = ["{}.sum(-1, keepdim=True)", "{}.amax(-1, keepdim=True)", "{}.softmax(-1)"]
FULL_REDUCTIONS = ["{}.mean()[None]", "{}.amin()[None]"]


def generate_expressions(leaves, unary):
    def extend_expressions(inner):
        unary_expressions = st.builds(str.format, st.sampled_from(unary), inner.map("({})".format))
        return unary_expressions | st.builds(
            str.format, st.sampled_from(BINARY), inner.map("({})".format), inner.map("({})".format)
        )

    return extend_expressions(extend_expressions(st.recursive(leaves, extend_expressions, max_leaves=2)))


def compile_lambda(parameters, body):
    return eval(f"lambda {parameters}: {body}", {"torch": torch, "F": F, "mg": mg})


@given(
    generate_expressions(
        st.sampled_from(["x", "y", "row", "column", "y[0]"]), UNARY + ROW_REDUCTIONS + FULL_REDUCTIONS
    ),
    st.sampled_from([(3, 3), (2, 5, 8), (37, 5), (1, 6)]),
)
def test_fuse(device, body, shape):
    args = (
        create_normal(*shape),
        create_normal(*shape[::-1]).permute(*range(len(shape))[::-1]) + 0.3,
        create_normal(shape[-1]) * 2,
    )
    check_fuse(compile_lambda("x, y, row, column", body), *args, create_normal(*shape[:-1], 1), device=device)


VECTORS = st.sampled_from(
    ["A[i]", "A.T[i]", "B[:, i]", "A[index[i]]", "B[:, index[i]]", "v[i : i + 6]", "B @ A[i]", "A[0]"]
)
SLICES = st.sampled_from(
    ["A[i, : end[i]]", "B[: end[i], index[i]]", "v[ptr[i] : ptr[i + 1]]", "v[: end[i]]", "A[i, 2]"]
)
RAGGED_SUMS = generate_expressions(SLICES, UNARY).map("({}).sum()[None]".format)


@given(
    generate_expressions(VECTORS | RAGGED_SUMS, UNARY + ROW_REDUCTIONS),
    st.lists(st.integers(0, 6), min_size=5, max_size=5),
)
def test_sapply(device, body, lengths):
    end = torch.tensor(lengths)
    ptr = torch.cat([end.new_zeros(1), end.cumsum(0)])
    args = create_normal(6, 6), create_normal(2, 6, 6)[1], create_normal(30), end, ptr, end - 1
    check_sapply(compile_lambda("i, A, B, v, end, ptr, index", body), range(5), *args, device=device)
