"""A kernel's module stays loaded while a launch or a CUDA graph can use it. Only the CUDA driver is a mock."""

import gc
from contextlib import nullcontext
from functools import partial
from itertools import count

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from minigrad.kernels.runtime import launch

pytestmark = pytest.mark.skipif(launch.INTERPRETED, reason="the interpreter loads no modules")
DEVICE, TARGET = torch.device("cuda", 0), GPUTarget("cuda", 90, 32)


@triton.jit
def fill_kernel(output_ptr):
    tl.store(output_ptr, 1)


class MockDriver:
    """Returns one handle per loaded module, and records the handle of each launch."""

    def __init__(self):
        self.utils, self.handles, self.loaded, self.launched = self, count(1), set(), []

    def get_current_device(self):
        return 0

    def get_current_target(self):
        return TARGET

    def get_device_properties(self, device):
        return {"max_shared_mem": 64 << 10}

    def load_binary(self, *args):
        self.loaded.add(handle := next(self.handles))
        return handle, handle, 0, 0, 1024

    def unload_module(self, handle):
        self.loaded.remove(handle)

    def launcher_cls(self, source, metadata):
        return self.record_launch

    def record_launch(self, grid_x, grid_y, grid_z, stream, function, *args):
        self.launched.append(function)


@pytest.fixture
def driver(monkeypatch):
    driver, loaded_kernels = MockDriver(), {}
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(launch, "_loaded_kernels", loaded_kernels)
    monkeypatch.setattr(launch, "initialize_triton", list)
    monkeypatch.setattr(launch, "current_device", lambda: 0)
    monkeypatch.setattr(launch, "current_stream", lambda device: 0)
    monkeypatch.setattr(launch, "compile_kernel", partial(launch.compile_kernel, target=TARGET))
    yield driver
    loaded_kernels.clear()  # while the mock driver can still unload them
    gc.collect()
    triton.compiler.compiler.max_shared_mem.cache_clear()


def create_launch():
    return launch.Launch(fill_kernel, 1, DEVICE, output_ptr=launch.Pointer(torch.int32, 16))


@pytest.mark.parametrize("address", [256, 260], ids=["aligned", "unaligned"])
def test_a_module_outlives_its_launch_objects(driver, address):
    for _ in range(2):
        create_launch()(address)
        gc.collect()
    assert driver.launched == [1, 1]
    assert driver.loaded == {1}


def test_loading_a_variant_twice_keeps_the_module_in_use(driver):
    variants = launch.find_missing_variants([create_launch()])
    create_launch()(256)
    launch.load_variants(variants)  # as would a second thread that also found the variant missing
    gc.collect()
    create_launch()(256)
    assert driver.launched == [1, 1]
    assert 1 in driver.loaded
