"""The op catalog: each op's inputs, minigrad call, PyTorch baselines and byte count.

A `build_*` function takes `Inputs` and returns an `OpCalls`. The suites, the matrix and the CPU benchmark each select
baselines from it by name. The entries for `fuse` and `sapply` are in `fusion_cases`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import minigrad as mg
from minigrad.bench.harness import MINIGRAD, Run, as_sequence
from minigrad.bench.inputs import Inputs
from minigrad.embeddings import embedding_bag

EAGER = "eager"  # the name of an op's default baseline
ORACLE = "oracle"  # gives the expected result where the baselines are nondeterministic; never timed

# The backward pass of `x[index]` adds duplicates serially. With more duplicates of one index, it can take minutes.
MAX_SERIAL_DUPLICATE_COUNT = 150_000

_TORCH_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}

Functions = dict[str, Callable[..., Any]]  # implementations by name


class Call(NamedTuple):
    """One implementation of an op, with its arguments."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]

    @property
    def tensors(self) -> list[Tensor]:
        return [arg for arg in self.args if isinstance(arg, Tensor)]

    def map_tensors(self, convert: Callable[[Tensor], Tensor]) -> Self:
        return self._replace(args=tuple(convert(arg) if isinstance(arg, Tensor) else arg for arg in self.args))

    @torch.no_grad()
    def compute_outputs(self) -> Sequence[Tensor]:
        return as_sequence(self.fn(*self.args))

    def create_run(self, leaves: Sequence[Tensor] = (), grad_outputs: Sequence[Tensor] = ()) -> Run:
        """Return a function that runs the forward pass and, if `grad_outputs` is given, the gradient for `leaves`."""
        fn, args = self
        if not grad_outputs:
            return lambda: fn(*args)
        return lambda: torch.autograd.grad(fn(*args), leaves, grad_outputs)


class OpCalls(NamedTuple):
    """The implementations of one op on one set of inputs."""

    calls: dict[str, Call]  # `MINIGRAD`, and each baseline by name
    # The minimum memory traffic in the op's suite: forward for gathers and scatters, otherwise forward and backward.
    # It assumes that a backward pass rereads its inputs. It is 0 for an op that has no suite.
    byte_count: int = 0


def bind_arguments(functions: Mapping[str, Callable[..., Any]], *args: Any) -> dict[str, Call]:
    return {name: Call(fn, args) for name, fn in functions.items()}


# Gathers


def _select_rows(x: Tensor, index: Tensor) -> Tensor:
    return x.index_select(0, index)


def _subscript_rows(x: Tensor, index: Tensor) -> Tensor:
    return x[index]


def build_row_gather(inputs: Inputs, api: str = "gather_rows") -> OpCalls:
    """`api` is "gather_rows", "index_select", "embedding", "nn.Embedding" or "IndexPlan"."""
    x, index = inputs.table, inputs.index
    calls = bind_arguments({MINIGRAD: mg.gather_rows, "index_select": _select_rows}, x, index)
    calls["F.embedding"] = Call(F.embedding, (index, x))
    if not x.requires_grad or index.bincount().max() <= MAX_SERIAL_DUPLICATE_COUNT:
        calls["x[index]"] = Call(_subscript_rows, (x, index))
    if api == "index_select":
        calls |= bind_arguments({MINIGRAD: mg.index_select, "index_select": torch.index_select}, x, 0, index)
    elif api == "embedding":
        calls[MINIGRAD] = Call(mg.embedding, (index, x))
    elif api == "nn.Embedding":
        calls[MINIGRAD] = Call(_replace_weight(mg.nn.Embedding(1, 1), x), (index,))
    elif api == "IndexPlan":
        plan = mg.IndexPlan(index, len(x))
        calls[MINIGRAD] = Call(lambda x: mg.gather_rows(x, plan), (x,))
    return OpCalls(calls, index.nbytes + 2 * len(index) * x.shape[1] * x.itemsize)


def _replace_weight(module: nn.Module, weight: Tensor) -> nn.Module:
    module.weight = weight
    return module


def build_gather_nd(inputs: Inputs) -> OpCalls:
    indices, x = inputs.index_tuples, inputs.nd_table
    stride = x.shape[1]
    functions = {
        MINIGRAD: mg.gather_nd,
        "x[index]": lambda x, i: x[i.unbind(1)],
        "index_select": lambda x, i: _select_rows(x.flatten(0, 1), torch.add(i[:, 1], i[:, 0], alpha=stride)),
    }
    output_bytes = len(indices) * math.prod(x.shape[indices.shape[1] :]) * x.itemsize
    return OpCalls(bind_arguments(functions, x, indices), indices.nbytes + 2 * output_bytes)


def build_gather(inputs: Inputs) -> OpCalls:
    return OpCalls(bind_arguments({MINIGRAD: mg.gather, EAGER: torch.gather}, inputs.table, 0, inputs.element_index))


def build_embedding_bag(inputs: Inputs, mode: str) -> OpCalls:
    functions = {MINIGRAD: partial(embedding_bag, mode=mode), EAGER: partial(F.embedding_bag, mode=mode)}
    return OpCalls(bind_arguments(functions, inputs.index, inputs.table, inputs.bag_offsets))


def build_embedding_bag_module(inputs: Inputs, mode: str) -> OpCalls:
    x, index = inputs.table, inputs.index
    classes = {MINIGRAD: mg.nn.EmbeddingBag, EAGER: nn.EmbeddingBag}
    modules = {name: _replace_weight(cls(1, 1, mode=mode), x) for name, cls in classes.items()}
    return OpCalls(bind_arguments(modules, index, inputs.bag_offsets))


# Scatters


def _add_rows(x: Tensor, index: Tensor, updates: Tensor) -> Tensor:
    return x.index_add(0, index, updates)


def _reduce_rows(reduce: str, x: Tensor, index: Tensor, updates: Tensor, include_self: bool = True) -> Tensor:
    element_index = index[:, None].expand_as(updates)
    return x.scatter_reduce(0, element_index, updates, _TORCH_REDUCTIONS[reduce], include_self=include_self)


def _get_row_scatter_baselines(reduce: str) -> Functions:
    """Return PyTorch's implementations of `scatter_rows(x, index, updates, reduce)`."""
    accumulates = reduce == "add"

    def put_rows(x: Tensor, index: Tensor, updates: Tensor) -> Tensor:
        return x.index_put((index,), updates, accumulates)

    if reduce == "none":
        return {"index_put": put_rows, "index_copy": lambda x, index, updates: x.index_copy(0, index, updates)}
    if accumulates:
        return {"index_put": put_rows, "scatter_reduce": partial(_reduce_rows, reduce), "index_add": _add_rows}
    return {
        "index_reduce": lambda x, index, updates: x.index_reduce(0, index, updates, _TORCH_REDUCTIONS[reduce]),
        "scatter_reduce": partial(_reduce_rows, reduce),
    }


def build_scatter_rows(inputs: Inputs, reduce: str) -> OpCalls:
    functions: Functions = {MINIGRAD: partial(mg.scatter_rows, reduce=reduce), **_get_row_scatter_baselines(reduce)}
    if reduce == "none":  # PyTorch does not specify which duplicate is written last
        functions[ORACLE] = mg.reference.scatter_rows
    return OpCalls(bind_arguments(functions, inputs.table, inputs.index, inputs.updates))


def build_index_add(inputs: Inputs) -> OpCalls:
    calls = build_scatter_rows(inputs, "add").calls
    functions: Functions = {MINIGRAD: mg.index_add, "index_add": torch.index_add}
    return OpCalls(calls | bind_arguments(functions, inputs.table, 0, inputs.index, inputs.updates))


def build_scatter_add(inputs: Inputs) -> OpCalls:
    functions: Functions = {MINIGRAD: mg.scatter_add, EAGER: torch.scatter_add}
    return OpCalls(bind_arguments(functions, inputs.table, 0, inputs.element_index, inputs.updates))


def build_scatter_nd(inputs: Inputs, reduce: str) -> OpCalls:
    """The baselines other than "index_put" and "linearized" take index tuples of length 2 only."""
    indices, x, updates = inputs.index_tuples, inputs.nd_table, inputs.updates
    shape, stride, tuple_length, accumulates = tuple(x.shape), x.shape[1], indices.shape[1], reduce == "add"

    def scatter_flattened(scatter: Callable[..., Tensor], x: Tensor, i: Tensor, updates: Tensor) -> Tensor:
        return scatter(x.flatten(0, 1), torch.add(i[:, 1], i[:, 0], alpha=stride), updates).unflatten(0, (-1, stride))

    def scatter_linearized(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
        index = indices[:, 0]
        for dim in range(1, tuple_length):
            index = index * shape[dim] + indices[:, dim]
        updates = updates.view(len(indices), -1)
        return _reduce_rows(reduce, x.view(-1, updates.shape[1]), index, updates).view(shape)

    functions: Functions = {
        MINIGRAD: partial(mg.scatter_nd, reduce=reduce),
        **{name: partial(scatter_flattened, fn) for name, fn in _get_row_scatter_baselines(reduce).items()},
    }
    if reduce in ("none", "add"):
        functions["index_put"] = lambda x, i, updates: x.index_put(i.unbind(1), updates, accumulates)
    if reduce == "none":
        functions[ORACLE] = mg.reference.scatter_nd
    else:
        functions["linearized"] = scatter_linearized
    return OpCalls(bind_arguments(functions, x, indices, updates), indices.nbytes + updates.nbytes + 2 * x.nbytes)


def build_gather_reduce(inputs: Inputs, reduce: str, weighted: bool = False, planned: bool = False) -> OpCalls:
    """The baselines differ in how they allocate the output."""
    x, src, dst, node_count = inputs.table, inputs.source_index, inputs.destination_index, inputs.row_count
    src_operand, dst_operand = (mg.IndexPlan(index, node_count) if planned else index for index in (src, dst))

    def gather_reduce(x: Tensor, weight: Tensor | None = None) -> Tensor:
        return mg.gather_reduce(x, src_operand, dst_operand, node_count, weight, reduce)

    def create_baseline(create_zeros: Callable[[Tensor], Tensor], in_place: bool = False) -> Callable[..., Tensor]:
        def reduce_messages(x: Tensor, weight: Tensor | None = None) -> Tensor:
            messages = x.index_select(0, src) if weight is None else x.index_select(0, src) * weight[:, None]
            zeros = create_zeros(x)
            if reduce != "add":
                return _reduce_rows(reduce, zeros, dst, messages, include_self=False)
            return zeros.index_add_(0, dst, messages) if in_place else zeros.index_add(0, dst, messages)

        return reduce_messages

    functions = {
        MINIGRAD: gather_reduce,
        EAGER: create_baseline(lambda x: x.new_zeros(x.shape)),
        "in place": create_baseline(lambda x: x.new_zeros(x.shape), in_place=True),
        "zeros_like": create_baseline(torch.zeros_like),
    }
    args = (x, inputs.edge_weight) if weighted else (x,)
    return OpCalls(bind_arguments(functions, *args), 4 * x.nbytes + 2 * src.nbytes)


# Slices


def _copy_contiguous(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def build_slice_rows(inputs: Inputs, start: int, length: int) -> OpCalls:
    x = inputs.x
    functions = {
        MINIGRAD: mg.slice_rows,
        EAGER: lambda x, start, length: _copy_contiguous(x.narrow(0, start, length)),
        "subscript": lambda x, start, length: x[start : start + length].clone(),
        "contiguous subscript": lambda x, start, length: _copy_contiguous(x[start : start + length]),
    }
    return OpCalls(bind_arguments(functions, x, start, length), 3 * length * x.shape[1] * x.itemsize + x.nbytes)


def build_split_rows(inputs: Inputs, sizes: Sequence[int], dim: int = 0) -> OpCalls:
    ranges = list(zip(accumulate(sizes, initial=0), sizes, strict=False))
    functions = {
        MINIGRAD: lambda x: mg.split_rows(x, sizes, dim),
        EAGER: lambda x: tuple(map(_copy_contiguous, x.split(sizes, dim))),
        "narrow": lambda x: [_copy_contiguous(x.narrow(dim, start, length)) for start, length in ranges],
    }
    return OpCalls(bind_arguments(functions, inputs.x), 4 * inputs.x.nbytes)


# Elementwise ops


def build_elementwise(inputs: Inputs, name: str, roles: Sequence[str] = ("x",)) -> OpCalls:
    """An op with the same name and signature in `torch`. `roles` names each operand's attribute of `inputs`."""
    operands = [getattr(inputs, role) for role in roles]
    functions = {MINIGRAD: getattr(mg, name), EAGER: getattr(torch, name)}
    # Each full-sized operand is read twice and has its gradient written; the output and its gradient add one pass each.
    pass_count = 3 * sum(role in ("x", "y") for role in roles) + 2
    return OpCalls(bind_arguments(functions, *operands), pass_count * inputs.x.nbytes)


def build_relu_module(inputs: Inputs) -> OpCalls:
    return OpCalls(bind_arguments({MINIGRAD: mg.nn.ReLU(), EAGER: nn.ReLU()}, inputs.x))


def build_scalar_maximum(inputs: Inputs) -> OpCalls:
    functions = {MINIGRAD: mg.maximum, EAGER: lambda x, scalar: torch.maximum(x, x.new_full((), scalar))}
    return OpCalls(bind_arguments(functions, inputs.x, 1))


def build_clamp(inputs: Inputs, bounds: tuple[float, float] = (0, 1), tensor_bounds: bool = False) -> OpCalls:
    """With `tensor_bounds`, minigrad takes 0-d tensors, as ONNX's Clip does. The baseline always takes scalars."""
    x = inputs.x
    minigrad_bounds = x.new_tensor(bounds) if tensor_bounds else bounds
    return OpCalls({MINIGRAD: Call(mg.clamp, (x, *minigrad_bounds)), EAGER: Call(torch.clamp, (x, *bounds))})


def build_select_argmax(inputs: Inputs) -> OpCalls:
    functions = {
        MINIGRAD: mg.select_argmax,
        EAGER: lambda score_x, score_y, x, y: torch.where(score_x >= score_y, x, y),
    }
    return OpCalls(bind_arguments(functions, *inputs.scores, inputs.x, inputs.y))
