"""Each private API in `kernels/runtime/private.py` behaves as the launcher assumes.

`load_kernel` also runs against a mock driver in `test_module_lifetime.py`.
"""

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from minigrad.kernels.runtime import launch, private

requires_compiler = pytest.mark.skipif(launch.INTERPRETED, reason="the interpreter replaces the compiler")
requires_gpu = pytest.mark.skipif(launch.INTERPRETED or not torch.cuda.is_available(), reason="needs a GPU")
H100 = GPUTarget("cuda", 90, 32)
SIZE = 512
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}
libdevice = private.InterpretedLibdevice()


@triton.jit
def fill_kernel(output_ptr, values, SIZE: tl.constexpr):
    tl.store(output_ptr + tl.arange(0, SIZE), values[0] + values[1])


def compile_fill_kernel(divisors, target):
    type_codes, constants = ("*i32", ("i32", "constexpr"), "constexpr"), {(1, 1): 1000, (2,): SIZE}
    return private.compile_with_types(fill_kernel, type_codes, constants, divisors, OPTIONS, target)


@requires_compiler
@pytest.mark.parametrize("is_aligned", [False, True])
def test_compile_with_types_applies_constants_and_divisors(is_aligned):
    compiled = compile_fill_kernel({(0,): 16} if is_aligned else {}, H100)
    assert "arith.constant 1000" in compiled.asm["ttir"]
    assert ("st.global.v4" in compiled.asm["ptx"]) == is_aligned


@requires_compiler
def test_the_backend_accepts_the_compiler_options():
    """Triton ignores an option that it does not know, so a renamed one would silently change the numerics."""

    @triton.jit
    def empty_kernel(DEPENDENT_LAUNCH: tl.constexpr):
        pass

    metadata = launch.compile_kernel(empty_kernel, (True,), 2, H100).metadata
    assert (metadata.num_warps, metadata.debug, metadata.launch_pdl) == (2, True, True)
    assert not (metadata.sanitize_overflow or metadata.enable_fp_fusion or metadata.enable_reflect_ftz)


def test_the_triton_key_is_cached():
    assert private.compute_triton_key().startswith(triton.__version__)
    assert private.compute_triton_key() is private.compute_triton_key()


def test_device_limits_come_from_the_active_driver(monkeypatch):
    class MockDriver:
        def __init__(self):
            self.utils = self

        def get_device_properties(self, device_index):
            return {"max_shared_mem": 1024 * device_index, "warpSize": 64}

    monkeypatch.setattr(triton.runtime.driver, "_active", driver := MockDriver())
    assert private.get_driver() is driver
    assert private.query_device_limits(3) == (3072, 64)


@requires_gpu
def test_device_limits_match_pytorch():
    shared_memory_bytes, warp_size = private.query_device_limits(0)
    assert shared_memory_bytes >= 48 << 10
    assert warp_size == torch.cuda.get_device_properties(0).warp_size


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of PyTorch")
def test_the_cuda_bindings_exist():
    assert callable(private.current_device) and callable(private.current_stream)
    assert callable(private.make_allocator((1,), torch.float32, torch.device("cuda", 0)))


@requires_gpu
def test_a_loaded_kernel_runs_on_the_current_stream():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        output = torch.zeros(SIZE, dtype=torch.int32, device="cuda")
        assert private.current_device() == torch.cuda.current_device()
        assert private.current_stream(private.current_device()) == stream.cuda_stream
        loaded = private.load_kernel(compile_fill_kernel({}, None))
        loaded.run(1, 1, 1, stream.cuda_stream, *loaded.handles, output.data_ptr(), (7, 1000), SIZE)
        assert output.tolist() == [1007] * SIZE


@pytest.mark.parametrize("shape", [(2, 3, 4), (2, 0, 4), (1, 3, 1)])
@pytest.mark.parametrize("order", [None, (2, 0, 1)])
def test_allocators_match_empty_permuted(device, shape, order):
    expected = torch.empty_permuted(shape, order or (0, 1, 2), dtype=torch.float16, device=device)
    strides = order and private.compute_ordered_strides(shape, order)
    actual = private.make_allocator(shape, expected.dtype, expected.device, strides)()
    assert (actual.shape, actual.stride()) == (expected.shape, expected.stride())
    assert (actual.dtype, actual.device) == (expected.dtype, expected.device)


@pytest.mark.kernels
@pytest.mark.skipif(not launch.INTERPRETED, reason="only the interpreter lacks libdevice")
def test_the_interpreted_libdevice_broadcasts_its_arguments():
    @triton.jit
    def round_power_kernel(x_ptr):
        pointers = x_ptr + tl.arange(0, 4)
        tl.store(pointers, libdevice.rint(libdevice.pow(tl.full((1,), 2, tl.float32), tl.load(pointers))))

    x = torch.tensor([-1, 0.5, 1.5, 3])
    round_power_kernel[(1,)](x)
    assert x.tolist() == [0, 1, 3, 8]
