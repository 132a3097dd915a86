"""Matrix multiplication, Einsum and Det."""

import torch
from torch import Tensor

import minigrad as mg
from minigrad.core.dtypes import upcast
from minigrad.onnx_frontend.ops.arithmetic import add_optional, to_floating_point
from minigrad.onnx_frontend.registry import Weight, op


@op("MatMul")
def matmul(a: Weight, b: Weight) -> Tensor:
    if a.is_floating_point() or not a.is_cuda:
        return torch.matmul(a, b)
    # cuBLAS has no matmul for these integer dtypes.
    if a.ndim == 1 or b.ndim == 1:
        return (a * b).sum(-1, dtype=a.dtype) if b.ndim == 1 else (a.unsqueeze(-1) * b).sum(-2, dtype=a.dtype)
    return (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2, dtype=a.dtype)


@op("Gemm", since=7)
def gemm(
    a: Weight,
    b: Weight,
    c: Weight | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = a.mT if transA and a.ndim > 1 else a, b.mT if transB else b
    if c is not None and a.ndim == 2 and a.is_floating_point():
        return torch.addmm(c, a, b, alpha=alpha, beta=beta)
    product = matmul(a, b)
    result = (
        _apply_scale(product, alpha) if c is None or beta == 0 else _apply_scale(product, alpha) + _apply_scale(c, beta)
    )
    return result.to(product.dtype)


def _apply_scale(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else factor * to_floating_point(x)


@op("GroupedMatMul", since=29)
def grouped_matmul(
    x: Tensor, weights: Weight, groups: Tensor, bias: Weight | None = None, *, transB: int = 0
) -> Tensor:
    """Multiply by every group's weight and gather the selected results, to avoid reading group sizes on the host."""
    products = torch.einsum("mk,gnk->mgn" if transB else "mk,gkn->mgn", x, weights)
    return mg.gather_nd(add_optional(products, bias), groups.unsqueeze(-1), batch_dims=1)


@op("Einsum", since=12)
def einsum(*operands: Weight, equation: str) -> Tensor:
    equation = equation.replace(" ", "")
    if operands[0].is_floating_point():
        return torch.einsum(equation, *operands)
    # A contraction calls cuBLAS, which lacks integer matmul. Keep every index in the output, and sum afterward.
    input_subscripts, arrow, output_subscripts = equation.partition("->")
    letters = sorted({letter for letter in input_subscripts if letter.isalpha()})
    if not arrow:
        output_subscripts = "..." + "".join(letter for letter in letters if input_subscripts.count(letter) == 1)
    summed_subscripts = "".join(letter for letter in letters if letter not in output_subscripts)
    products = torch.einsum(f"{input_subscripts}->{output_subscripts}{summed_subscripts}", *operands)
    return (
        products.sum(tuple(range(-len(summed_subscripts), 0)), dtype=products.dtype) if summed_subscripts else products
    )


@op("Det", since=11)
def det(x: Tensor) -> Tensor:
    return torch.linalg.det(upcast(x)).to(x.dtype)
