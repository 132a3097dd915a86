"""The program that eager calls run: the rewritten graph, with shape constants cached between calls."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor

from minigrad.core.lazy import LazyModule
from minigrad.core.router import Route
from minigrad.fusion.proxy import get_dtype_settings
from minigrad.kernels.runtime.locks import create_lock
from minigrad.onnx_frontend import rewrites
from minigrad.onnx_frontend.errors import RewriteNotApplicable
from minigrad.onnx_frontend.host import Context
from minigrad.onnx_frontend.lowering.codegen import GeneratedCode, generate_code
from minigrad.onnx_frontend.lowering.placement import Placement
from minigrad.onnx_frontend.runtime.shape_constants import find_shape_constants
from minigrad.onnx_frontend.serialization.initializers import get_stored_tensor
from minigrad.onnx_frontend.tensors import TORCH_DTYPES

MAX_SIGNATURE_COUNT, MAX_CACHED_BYTES = 256, 2**26

# These fused ops choose the strides of their outputs, which must not affect a caller's `view`.
_STRIDE_CHANGING_OPS = ("MatmulWithEpilogue", "Attention", "FusionGroup", "SwapLastAxes")

_get_signature = attrgetter("shape", "dtype")
_launch = LazyModule("minigrad.kernels.runtime.launch")


class OptimizedProgram:
    """The code generated from `graph` after `rewrites.PASSES`.

    `placement` and `unoptimized_code` are those of `graph` itself. Both programs use the same list of constants.
    """

    def __init__(
        self,
        graph: ir.Graph,
        inputs: list[ir.Value],
        weights: list[ir.Value],
        placement: Placement,
        unoptimized_code: GeneratedCode,
    ) -> None:
        placeholders = {value: get_stored_tensor(value) for value in weights}
        optimized_graph, calls = rewrites.rewrite_graph(graph, placement, placeholders, rewrites.PASSES)
        self.placement = Placement(optimized_graph, calls, placement.constants)
        shape_constants, self.is_static = find_shape_constants(optimized_graph, self.placement)
        self.may_change_strides = any(node.op_type in _STRIDE_CHANGING_OPS for node in calls)
        self._weight_assumptions = [
            (_get_broadcast_pattern(x.shape.numpy()), TORCH_DTYPES[x.dtype]) for x in placeholders.values()
        ]
        self.code = generate_code(optimized_graph, inputs, weights, self.placement, unoptimized_code, shape_constants)

    def supports_weights(self, weights: list[Tensor], ctx: Context) -> bool:
        """Return whether `weights`, which a user may replace, have the dtypes and broadcasting that rewrites assume."""
        return all(
            _get_broadcast_pattern(weight.shape) == pattern and weight.dtype == ctx.dtype(dtype)
            for weight, (pattern, dtype) in zip(weights, self._weight_assumptions, strict=True)
        )


def _get_broadcast_pattern(shape: Sequence[int]) -> list[bool]:
    return [size == 1 for size in shape]


class _CacheEntry(NamedTuple):
    values: tuple[Any, ...]
    nbytes: int
    stream: torch.cuda.Stream | None  # The stream that computed the tensors in `values`.


class ShapeConstantCache:
    """One module's shape constants for each call signature, with first-in, first-out eviction."""

    def __init__(self) -> None:
        self._entries: dict[Any, _CacheEntry] = {}
        self._lock = create_lock()
        # The weights' shapes and dtypes, and a token that represents them in keys because it is faster to hash.
        self._weight_state: tuple[Any, object] = None, None
        # Entries that a CUDA graph reads. They are never freed, since the graph's lifetime is unknown.
        self._captured_entries: dict[int, _CacheEntry] = {}

    def run_program(
        self,
        program: OptimizedProgram,
        route: Route,
        ctx: Context,
        weights: list[Tensor],
        constants: Sequence[Tensor],
        inputs: Sequence[Tensor],
    ) -> tuple[Tensor, ...]:
        """Run the generated function `again` on a cache hit. On a miss, run `main` and cache its shape constants.

        `route` is the result of `select_route` for `inputs` and `weights` together.

        Raises:
            RewriteNotApplicable: `program` does not support `weights` or `inputs`.
        """
        is_cuda = ctx.device.type == "cuda"
        stream = torch.cuda.current_stream(ctx.device) if is_cuda else None
        is_capturing = is_cuda and torch.cuda.is_current_stream_capturing()
        (previous_signatures, weight_token), weight_signatures = self._weight_state, list(map(_get_signature, weights))
        if weight_signatures != previous_signatures:
            if not program.supports_weights(weights, ctx):
                raise RewriteNotApplicable
            self._weight_state = weight_signatures, (weight_token := object())
        key = weight_token, get_dtype_settings(), torch.is_inference_mode_enabled(), *map(_get_signature, inputs)
        entry, functions = self._entries.get(key), program.code.namespace
        if entry is not None and (is_capturing or not entry.nbytes or entry.stream == stream):
            if is_capturing:
                self._captured_entries[id(entry)] = entry
            return functions["again"](ctx, weights, constants, entry.values, *inputs)

        def run_main() -> tuple[tuple[Tensor, ...], tuple[Any, ...]]:
            return functions["main"](ctx, weights, constants, *inputs)

        can_precompile = route is Route.KERNELS and program.is_static
        outputs, values = _launch.run_with_precompilation(run_main) if can_precompile else run_main()
        nbytes = sum(x.untyped_storage().nbytes() for x in values if isinstance(x, Tensor))
        # During a capture kernels do not execute, so the tensors in `values` are uninitialized.
        if not is_capturing and nbytes <= MAX_CACHED_BYTES:
            self._insert_entry(key, _CacheEntry(values, nbytes, stream))
        return outputs

    def _insert_entry(self, key: Any, entry: _CacheEntry) -> None:
        with self._lock:
            self._entries[key] = entry
            excess_bytes = sum([cached.nbytes for cached in self._entries.values()]) - MAX_CACHED_BYTES
            while len(self._entries) > MAX_SIGNATURE_COUNT or excess_bytes > 0:
                excess_bytes -= self._entries.pop(next(iter(self._entries))).nbytes
