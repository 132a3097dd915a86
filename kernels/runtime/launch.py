"""The kernel launcher. A `Launch` binds everything but pointers and scalars in advance, so repeating it is cheap.

Unlike `kernel[grid](...)`, it specializes only on the caller's hints: `Pointer.alignment`, `Multiple` and `Const`. An
`int` is a run-time argument whatever its value, so a new length causes no compilation.
"""

import ctypes
import hashlib
import linecache
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import ContextVar
from functools import cache, lru_cache
from math import gcd
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from minigrad.kernels.runtime import private
from minigrad.kernels.runtime.index_errors import INTERPRETED
from minigrad.kernels.runtime.private import ArgumentPath, LoadedKernel, current_device, current_stream

# The decorator for functions that build a plan of launches from shapes, strides and dtypes. Plans hold no tensors.
cache_plan = lru_cache(maxsize=1024)

TRITON_DTYPES = {
    torch.bool: tl.uint8,
    torch.uint8: tl.uint8,
    torch.uint16: tl.uint16,
    torch.uint32: tl.uint32,
    torch.uint64: tl.uint64,
    torch.int8: tl.int8,
    torch.int16: tl.int16,
    torch.int32: tl.int32,
    torch.int64: tl.int64,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
}
_INTEGER_TYPE_CODES = {tl.uint8: "u8", tl.uint16: "u16", tl.uint32: "u32", tl.uint64: "u64"}
_INTEGER_TYPE_CODES |= {tl.int8: "i8", tl.int16: "i16", tl.int32: "i32", tl.int64: "i64"}
_INTEGER_DTYPE_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class TensorLayout(NamedTuple):
    """The metadata of a tensor."""

    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype
    device: torch.device


class Pointer(NamedTuple):
    """An address passed on each call. One that is not a multiple of `alignment` bytes selects another variant."""

    dtype: torch.dtype
    alignment: int = 1


class Scalar(NamedTuple):
    """A Python number passed on each call. `type_code` is "fp32", "fp64" or "i64"."""

    type_code: str


class Multiple(NamedTuple):
    """A run-time integer that the compiler may assume to be divisible by `factor`."""

    value: int
    factor: int


class Const(NamedTuple):
    """A compile-time value inside a tuple argument."""

    value: Any


_NONE = Const(None)

# The key of one compiled kernel: (kernel, signature, num_warps, device index). A plain tuple, as calls may build one.
Variant = tuple[Any, tuple[Any, ...], int, int]

_compile_batch: ContextVar["_CompileBatch | None"] = ContextVar("minigrad_compile_batch", default=None)
_get_compile_batch = _compile_batch.get


def make_vector_pointer(dtype: torch.dtype | None, vector_width: int = 1) -> Pointer | None:
    """Return a `Pointer` for accesses of `vector_width` elements, or None if `dtype` is None.

    A larger alignment hint would make Triton assign more consecutive elements to each thread, which coalesces worse.
    """
    if dtype is None:
        return None
    return Pointer(dtype, min(vector_width * dtype.itemsize, 16) if vector_width > 1 else 1)


def check_operands(op_name: str, dtype: torch.dtype, *devices: torch.device | None) -> None:
    """Raise TypeError if the kernels do not support `dtype`, and ValueError if `devices` differ. None is ignored."""
    if dtype not in TRITON_DTYPES:
        raise TypeError(f"{op_name}: {dtype} is not supported")
    device_names = sorted({str(device) for device in devices if device is not None})
    if len(device_names) > 1:
        raise ValueError(f"{op_name}: all tensors must be on one device, got {' and '.join(device_names)}")


def get_bitcast_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the integer dtype of the same size. Kernels that only copy use it, and so compile once per size."""
    return _INTEGER_DTYPE_BY_SIZE[dtype.itemsize]


def select_offset_dtype(*extents: int) -> tl.dtype:
    """Return int32 if it holds all `extents`, with a margin for the masked lanes of a last block, and else int64."""
    return tl.int32 if max(extents) < 2**31 - 2**24 else tl.int64


@cache
def supports_dependent_launch(device: torch.device) -> bool:
    """Return whether `device` has programmatic dependent launch (sm_90 and later). See `sync_dependent_launch`."""
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (9, 0)


def cdiv(a: int, b: int) -> int:
    """Return `a / b`, rounded up."""
    return -(-a // b)


def next_power_of_two(n: int) -> int:
    """Return the smallest power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def _rebuild_tuple(prototype: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    return tuple(items) if type(prototype) is tuple else type(prototype)(*items)


def _split_arguments(args: Iterable[Any]) -> tuple[list[Any], list[Any]]:
    """Return the signature of `args`, which selects the variant, and their values without hints."""
    signature: list[Any] = []
    values = []
    for arg in args:
        arg_type = type(arg)
        if arg_type is int:
            signature.append("i32" if abs(arg) < 2**31 else "i64")
        elif arg_type is Pointer or arg_type is Scalar:
            signature.append(arg)
        elif arg is None:
            signature.append(_NONE)
        elif arg_type is Const:
            signature.append(arg)
            arg = tl.constexpr(arg.value) if INTERPRETED else arg.value
        elif arg_type is Multiple:  # the signature keeps only whether the value needs 64 bits
            signature.append(Multiple(2**31 if abs(arg.value) >= 2**31 else 0, arg.factor))
            arg = arg.value
        else:
            nested_signature, nested_values = _split_arguments(arg)
            signature.append(_rebuild_tuple(arg, nested_signature))
            arg = _rebuild_tuple(arg, nested_values)
        values.append(arg)
    return signature, values


@cache
def _count_parameters(names: tuple[str, ...]) -> tuple[int, int, int]:
    """Return how many parameters are pointers, how many are pointers or scalars, and how many are not constexprs."""
    pointer_count = sum(name.endswith("_ptr") for name in names)
    scalar_count = sum(name.endswith("_value") for name in names)
    return pointer_count, pointer_count + scalar_count, sum(not name.isupper() for name in names)


class Launch:
    """A kernel bound to a 1-d grid and its arguments. Call it with the addresses, as integers, and then the scalars.

    The kernel's parameters must have this order and these names:

    1. `*_ptr`, bound to a `Pointer`, or to None if this variant does not use it. Each call passes an address for both.
    2. `*_value`, bound to a `Scalar`.
    3. Other lowercase names, bound to an `int`, a `Multiple` or a nested tuple, which may also hold a `Const` or None.
    4. Uppercase names, for constexprs. A last one named `DEPENDENT_LAUNCH` enables programmatic dependent launch, and
       is bound here to whether `device` supports that.

    Args:
        kernel: a `@triton.jit` function.
        program_count: the grid size. With 0, calls do nothing.
        device: the device to launch on, which need not be the current one.
        num_warps: the number of warps per program.
        **args: every argument of `kernel` except `DEPENDENT_LAUNCH`, in order.
    """

    def __init__(
        self, kernel: Any, program_count: int, device: torch.device, num_warps: int = 4, /, **args: Any
    ) -> None:
        if kernel.arg_names[-1] == "DEPENDENT_LAUNCH":
            args["DEPENDENT_LAUNCH"] = supports_dependent_launch(device)
        assert list(args) == kernel.arg_names, kernel.arg_names
        self.kernel, self.program_count, self.num_warps = kernel, program_count, num_warps
        self.device_index = device.index
        self._pointer_count, self._per_call_count, runtime_count = _count_parameters(tuple(args))
        arguments = tuple(args.values())
        signature, values = _split_arguments(arguments[:runtime_count])
        self.signature = (*signature, *arguments[runtime_count:])
        self._bound_values = (*values[self._per_call_count :], *arguments[runtime_count:])
        self._aligned_kernel: LoadedKernel | None = None  # the variant for 16-byte-aligned addresses

    def __call__(self, *values: float) -> None:
        if not self.program_count:
            return
        if INTERPRETED:
            return self._run_interpreter(values)
        device = self.device_index
        if current_device() != device:
            with torch.cuda.device(device):
                return self(*values)
        is_aligned = gcd(16, *values[: self._pointer_count]) == 16  # type: ignore[arg-type]
        loaded = self._aligned_kernel if is_aligned else None
        if loaded is None:
            variant = self.kernel, self.specialize_signature(values), self.num_warps, device
            if variant not in _loaded_kernels:
                load_variants([variant])
            loaded = _loaded_kernels.get(variant)
            if is_aligned:
                self._aligned_kernel = loaded
        if loaded is None or _get_compile_batch():  # see `run_with_precompilation`
            return
        run, handles, _ = loaded
        # Concatenating tuples is faster than unpacking each.
        run(*((self.program_count, 1, 1, current_stream(device)) + handles + values + self._bound_values))  # noqa: RUF005

    def specialize_signature(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return the signature without the alignment hints that the addresses in `values` violate."""
        per_call = [
            Pointer(arg.dtype) if type(arg) is Pointer and value % arg.alignment else arg
            for arg, value in zip(self.signature, values, strict=False)
        ]
        return (*per_call, *self.signature[len(per_call) :])

    def _run_interpreter(self, values: tuple[Any, ...]) -> None:
        args: list[Any] = []
        for arg, value in zip(self.signature[: self._per_call_count], values, strict=True):
            if type(arg) is Pointer:  # the interpreter takes an address only from a tensor
                memory = (ctypes.c_char * 8).from_address(value) if value else bytearray(8)
                args.append(torch.frombuffer(memory, dtype=torch.uint8 if arg.dtype == torch.bool else arg.dtype))
            else:
                args.append(value if type(arg) is Scalar else None)
        with np.errstate(all="ignore"):  # masked lanes may overflow or divide by zero
            self.kernel[(self.program_count,)](*args, *self._bound_values)


def _flatten_signature(arg: Any, path: ArgumentPath) -> Iterator[tuple[ArgumentPath, Any]]:
    if type(arg) in (str, Pointer, Scalar, Multiple, Const):
        yield path, arg
    else:
        for i, item in enumerate(arg):
            yield from _flatten_signature(item, (*path, i))


def _get_type_code(arg: Any) -> Any:
    arg_type = type(arg)
    if arg_type is Pointer:
        return "*" + _INTEGER_TYPE_CODES.get(TRITON_DTYPES[arg.dtype], str(TRITON_DTYPES[arg.dtype]))
    if arg_type is Multiple:
        return "i64" if arg.value else "i32"
    if arg_type is Const:
        return "constexpr"
    if arg_type is Scalar:
        return arg.type_code
    return arg if arg_type is str else _rebuild_tuple(arg, [_get_type_code(item) for item in arg])


def compile_kernel(kernel: Any, signature: tuple[Any, ...], num_warps: int, target: Any = None) -> Any:
    """Compile `kernel` for a `Launch.signature`. `target` is a `GPUTarget`, or None for the current device."""
    runtime_count = _count_parameters(tuple(kernel.arg_names))[2]
    signature = (*signature[:runtime_count], *map(Const, signature[runtime_count:]))
    leaves = dict(_flatten_signature(signature, ()))
    constants = {path: arg.value for path, arg in leaves.items() if type(arg) is Const}
    divisors = {path: arg[1] for path, arg in leaves.items() if type(arg) in (Pointer, Multiple) and arg[1] > 1}
    options = {
        "num_warps": num_warps,
        "debug": True,  # keeps device-side asserts
        "sanitize_overflow": False,
        "enable_fp_fusion": False,  # without FMA contraction, a multiplication rounds identically in every kernel
        "enable_reflect_ftz": False,  # libdevice preserves subnormals, as it does for PyTorch
    }
    if kernel.arg_names[-1] == "DEPENDENT_LAUNCH" and signature[-1].value:
        options["launch_pdl"] = True
    return private.compile_with_types(kernel, _get_type_code(signature), constants, divisors, options, target)


# Entries are never removed or replaced: a captured CUDA graph may launch a kernel after its plan has been evicted.
_loaded_kernels: dict[Variant, LoadedKernel] = {}


@cache
def initialize_triton() -> list[Future[Any]]:
    """Start the 1-2 s of initialization before Triton's first compilation on background threads.

    Returns:
        The futures of its cache key and of its driver.
    """
    pool = ThreadPoolExecutor()
    futures = [pool.submit(private.compute_triton_key), pool.submit(private.get_driver)]
    pool.shutdown(wait=False)
    return futures


class DeviceLimits(NamedTuple):
    """The resources that one program may use."""

    shared_memory_bytes: int
    warp_size: int
    thread_count: int = 1024


@cache
def get_device_limits(device: torch.device) -> DeviceLimits:
    """Return the limits of `device`. The CPU, where kernels run in the interpreter, has those of an H100."""
    if device.type != "cuda":
        return DeviceLimits(227 << 10, 32)
    initialize_triton()[1].result()
    return DeviceLimits(*private.query_device_limits(device.index))


def _load_variant(variant: Variant) -> None:
    kernel, signature, num_warps, device_index = variant
    wait(initialize_triton())
    with torch.cuda.device(device_index):
        _loaded_kernels.setdefault(variant, private.load_kernel(compile_kernel(kernel, signature, num_warps)))


def find_missing_variants(launches: Iterable[Launch]) -> list[Variant]:
    """Return the variants that `launches` need for aligned addresses and that are not loaded yet."""
    on_gpu = [x for x in launches if x.program_count and x.device_index is not None]
    required = dict.fromkeys((x.kernel, x.signature, x.num_warps, x.device_index) for x in on_gpu)
    return [variant for variant in required if variant not in _loaded_kernels]


class _CompileBatch:
    """Compiles variants on a thread pool, as the compilers mostly run without the GIL. It is falsy while empty."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 8) + 1)
        self._futures: dict[Variant, Future[None]] = {}

    def __bool__(self) -> bool:
        return bool(self._futures)

    def submit_variants(self, variants: Sequence[Variant]) -> None:
        for variant in variants:
            if variant not in self._futures:
                initialize_triton()
                self._futures[variant] = self._pool.submit(_load_variant, variant)

    def wait_until_loaded(self) -> None:
        self._pool.shutdown()
        for future in self._futures.values():
            future.result()


def load_variants(variants: Sequence[Variant]) -> None:
    """Compile and load `variants` in parallel. Inside `run_with_precompilation`, return without waiting."""
    if (batch := _get_compile_batch()) is not None:
        batch.submit_variants(variants)
    elif len(variants) == 1:
        _load_variant(variants[0])
    elif variants:
        (batch := _CompileBatch()).submit_variants(variants)
        batch.wait_until_loaded()


def run_with_precompilation[R](function: Callable[[], R]) -> R:
    """Return `function()`, compiling in parallel the kernels that it launches and that are not loaded yet.

    From the first missing kernel on, launches only submit their compilation, and `function` is then called again. So it
    must have no side effects, and its PyTorch ops must tolerate the uninitialized outputs of skipped launches.
    """
    token = _compile_batch.set(batch := _CompileBatch())
    try:
        result = function()
    finally:
        _compile_batch.reset(token)
        batch.wait_until_loaded()
    if not batch:
        return result
    del result
    return function()


def define_kernel(name: str, source: str, **global_names: Any) -> Any:
    """Return `triton.jit` of the function `name` that `source` defines, with `global_names` as its globals."""
    filename = f"<minigrad {name} {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    # Triton reads a function's source through `inspect`, which consults `linecache`.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace = {"__name__": __name__, **global_names}
    exec(compile(source, filename, "exec"), namespace)
    return triton.jit(namespace[name])
