"""Without a GPU: every kernel compiles within the limits of each target, and a new length needs no new variant."""

import ast
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import triton
from triton.backends.compiler import GPUTarget

import minigrad as mg
from minigrad import kernels
from minigrad.aten.cpu_shortcuts import CPU_SHORTCUTS
from minigrad.core import router
from minigrad.kernels.runtime import launch
from minigrad.replay import buffer
from tests.kernels.helpers import KERNEL_MODULES
from tests.kernels.workloads import WORKLOADS, create_index, create_values, prepare_workload
from tests.minigrad.fusion.test_table import MINUS_ONE_FUNCTIONS
from tests.oracles import run_with_gradients

pytestmark = pytest.mark.skipif(launch.INTERPRETED, reason="the interpreter replaces the compiler")

H100 = GPUTarget("cuda", 90, 32)
# The bytes of shared memory that one program may use on every GPU of the architecture.
TARGETS = {
    GPUTarget("cuda", 75, 32): 64 << 10,
    GPUTarget("cuda", 86, 32): 99 << 10,
    H100: 227 << 10,
    GPUTarget("cuda", 120, 32): 99 << 10,
    GPUTarget("hip", "gfx942", 64): 64 << 10,
}
HOPPER_ONLY_WORKLOADS = ("matmul", "convolutions", "attention")


def supports_dependent_launch(target):
    return target.backend == "cuda" and target.arch >= 90


@pytest.fixture
def target():
    return H100


@pytest.fixture
def variants(patch_planner, monkeypatch, target):
    """Routes CPU tensors to the kernels, and records each variant instead of launching it."""
    recorded_variants, limits = set(), launch.DeviceLimits(TARGETS[target], target.warp_size)

    def record_variant(self, *values):
        recorded_variants.add((self.kernel, self.specialize_signature(values), self.num_warps))

    patch_planner(launch.Launch, "__call__", record_variant)
    patch_planner(torch.version, "hip", "7" if target.backend == "hip" else None)
    for module in (router, buffer):
        patch_planner(module, "INTERPRETED", True)
    for op_name in CPU_SHORTCUTS:
        monkeypatch.setitem(CPU_SHORTCUTS, op_name, lambda *_: None)
    for module in KERNEL_MODULES:
        patch_planner(
            module, "supports_dependent_launch", lambda device: supports_dependent_launch(target), raising=False
        )
        patch_planner(module, "get_device_limits", lambda device: limits, raising=False)
    return recorded_variants


def run_workload(name, *length):
    fn, inputs = prepare_workload(name, "cpu", *length)
    fn(*inputs)


def assert_variants_fit(variants, target):
    assert variants
    for variant in variants:
        compiled = launch.compile_kernel(*variant, target)
        assert compiled.asm["hsaco" if target.backend == "hip" else "cubin"]
        assert compiled.metadata.shared <= TARGETS[target]
        assert compiled.metadata.num_warps * target.warp_size <= 1024
        if not supports_dependent_launch(target):
            assert "griddepcontrol" not in compiled.asm["llir"] and "prefetch.global" not in compiled.asm["llir"]


@pytest.mark.parametrize(
    ("target", "name"),
    [(target, name) for target in TARGETS for name in WORKLOADS if target == H100 or name not in HOPPER_ONLY_WORKLOADS],
    ids=lambda value: getattr(value, "arch", value),
)
def test_kernels_compile(variants, target, name):
    run_workload(name)
    assert_variants_fit(variants, target)


def create_transposed(*shape, dtype):
    return torch.empty(shape[::-1], dtype=dtype).permute(*reversed(range(len(shape))))


@pytest.mark.parametrize(
    ("fn", "shape", "dtype", "create_other"),
    [
        (lambda x, y: (x + y).softmax(-1), (1024, 512), torch.float64, create_transposed),
        (lambda x, y: (x + y).softmax(-1), (1024, 16384), torch.float32, torch.empty),
        (lambda x, y: (x + y).softmax(0), (512, 1024), torch.float64, create_transposed),
        (lambda x, y: F.layer_norm(x, y.shape[1:], y[0]), (600, 65, 126), torch.float64, create_transposed),
    ],
    ids=["mixed layouts", "wide", "first axis", "two padded axes"],
)
@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.arch)
def test_large_fused_tiles_fit(variants, target, fn, shape, dtype, create_other):
    inputs = torch.empty(shape, dtype=dtype).requires_grad_(), create_other(*shape, dtype=dtype).requires_grad_()
    output = mg.fuse(fn)(*inputs)
    torch.autograd.grad(output, inputs, output.detach())
    assert_variants_fit(variants, target)


@pytest.mark.parametrize("index_count", [2**15, 2**16, 2**20])
@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.arch)
def test_the_largest_sort_blocks_fit(variants, target, index_count):
    mg.IndexPlan(torch.zeros(index_count, dtype=torch.int64), 2**22)
    assert_variants_fit(variants, target)


def test_every_kernel_module_is_found():
    """`pkgutil.walk_packages` silently skips a directory with no `__init__.py`."""
    source_paths = {path.resolve() for directory in kernels.__path__ for path in Path(directory).rglob("*.py")}
    assert {Path(module.__file__).resolve() for module in KERNEL_MODULES} == source_paths


def test_workloads_cover_every_launch_site_and_device_function(variants, monkeypatch):
    covered_sites, initialize_launch = set(), launch.Launch.__init__

    def record_site(self, *args, **kwargs):
        caller = sys._getframe(1)
        covered_sites.add((Path(caller.f_code.co_filename).resolve(), caller.f_lineno))
        initialize_launch(self, *args, **kwargs)

    monkeypatch.setattr(launch.Launch, "__init__", record_site)
    for name in WORKLOADS:
        run_workload(name)
    sites = {
        (Path(module.__file__).resolve(), node.lineno)
        for module in KERNEL_MODULES
        for node in ast.walk(ast.parse(Path(module.__file__).read_text()))
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "Launch"
    }
    assert covered_sites == sites

    reached, pending = set(), [kernel for kernel, _, _ in variants]
    while pending:
        if (function := pending.pop().fn) not in reached:
            reached.add(function)
            referenced = map(function.__globals__.get, function.__code__.co_names)
            pending += (x for x in referenced if isinstance(x, triton.JITFunction))
    defined = {x.fn for module in KERNEL_MODULES for x in vars(module).values() if isinstance(x, triton.JITFunction)}
    assert [function.__name__ for function in defined - reached] == []


@pytest.mark.parametrize("name", [name for name in WORKLOADS if name not in HOPPER_ONLY_WORKLOADS])
def test_new_lengths_need_no_new_variants(variants, name):
    run_workload(name, 4500)
    initial_variants = set(variants)
    for length in (4501, 4512, 4608, 4999):
        run_workload(name, length)
    assert variants == initial_variants


@pytest.mark.parametrize("fn", [mg.sign, *map(mg.fuse, MINUS_ONE_FUNCTIONS)])
def test_no_bool_is_converted_to_bfloat16_as_a_signed_integer(variants, fn):
    fn(create_values(4096, dtype=torch.bfloat16))
    (variant,) = variants
    assert not re.search(r"sitofp (<\d+ x )?i1\b.*bfloat", launch.compile_kernel(*variant, H100).asm["llir"])


def test_aligned_rows_use_16_byte_loads_and_stores(variants):
    run_with_gradients(
        lambda x: mg.relu(mg.slice_rows(mg.gather_rows(x, create_index(99, 3000)), 1, 2000)), create_values(99, 64)
    )
    copy_kernels = [
        launch.compile_kernel(*variant, H100)
        for variant in variants
        if variant[0].__name__ not in ("sort_kernel", "merge_kernel")
    ]
    assert len(copy_kernels) >= 6
    assert all("ld.global.v4" in kernel.asm["ptx"] and "st.global.v4" in kernel.asm["ptx"] for kernel in copy_kernels)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, b: -torch.min(x * x, x.clamp(0.8, 1.2) * x),
        lambda x, b: F.gelu(x + b),
        lambda x, b: F.layer_norm(x, b.shape, b, b),
    ],
)
def test_a_fused_function_has_one_forward_kernel_one_backward_kernel_and_a_reduction(variants, fn):
    x, b = create_values(300, 512).requires_grad_(), torch.empty(512, requires_grad=True)
    output = mg.fuse(fn)(x, b)
    assert len(variants) == 1
    output.backward(output.detach())
    assert len(variants) == 2 + (b.grad is not None)
    assert sum("st.global.v4" in launch.compile_kernel(*variant, H100).asm["ptx"] for variant in variants) >= 2
