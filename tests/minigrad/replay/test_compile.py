"""Without a GPU: a new batch size compiles no new kernel variant, and image fields use vectorized loads."""

import pytest
import torch
from triton.backends.compiler import GPUTarget

import minigrad as mg
from minigrad.kernels.runtime import launch
from tests.minigrad.replay.list_buffer import MIXED_FIELDS, create_random_batch

pytestmark = pytest.mark.skipif(launch.INTERPRETED, reason="the interpreter replaces the compiler")
H100 = GPUTarget("cuda", 90, 32)


@pytest.fixture
def variants(monkeypatch):
    launched = set()
    monkeypatch.setattr(
        launch.Launch,
        "__call__",
        lambda self, *values: launched.add((self.kernel, self.specialize_signature(values), self.num_warps)),
    )
    return launched


def create_kernel_buffer(fields, prioritized=False):
    buffer = mg.ReplayBuffer(4000, fields, "cpu", prioritized=prioritized)
    buffer._uses_kernels = True
    return buffer


def call_all_methods(buffer, batch_size):
    index, batch = torch.zeros(batch_size, dtype=torch.int64), create_random_batch(buffer, batch_size)
    buffer.add(**batch)
    buffer.sample(batch_size)
    buffer.sample_with_weights(batch_size)
    buffer[index] = buffer[index]
    if buffer.prioritized:
        buffer.update_priorities(index, torch.ones(batch_size))


@pytest.mark.parametrize("prioritized", [False, True])
def test_one_set_of_variants_serves_all_batch_sizes(variants, prioritized):
    call_all_methods(buffer := create_kernel_buffer(MIXED_FIELDS, prioritized), 256)
    initial_variants = set(variants)
    assert len(initial_variants) == 5 + prioritized
    for batch_size in (1, 33, 20_000):
        call_all_methods(buffer, batch_size)
    assert variants == initial_variants


def test_images_use_16_byte_vectors_and_one_tree_search(variants):
    buffer = create_kernel_buffer({"done": ((), torch.bfloat16), "image": ((4, 84, 84), torch.uint8)}, prioritized=True)
    buffer.add(done=torch.zeros(2, dtype=torch.float64), image=torch.zeros(2, 4, 84, 84, dtype=torch.uint8))
    buffer.sample(2)
    assert len(variants) == 2
    for variant in variants:
        code = launch.compile_kernel(*variant, H100).asm
        assert "ld.global.v4" in code["ptx"] and "st.global.v4" in code["ptx"]
        assert code["ttgir"].count('"tt.scan"') == 3 * (variant[0].__name__ == "read_rows_kernel")
