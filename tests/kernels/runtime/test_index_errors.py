"""An out-of-bounds index in each op and strategy: an IndexError inside `checked()`, else a device-side assert."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import minigrad as mg
from minigrad.embeddings import embedding_bag
from tests.kernels.processes import run_in_subprocess

pytestmark = pytest.mark.gpu

ROW_COUNT = 600
BLOCK_LENGTH, MERGE_LENGTH, RADIX_LENGTH = 5, 3000, 70_000  # an index length for each sort algorithm
accelerated = mg.accelerate()
accelerated.close()


def create_updates(x, index):
    return x[:1].expand(len(index), -1)


def create_index_pairs(index):
    return torch.stack([index * 0, index], 1)


def create_buffer(x):
    buffer = mg.ReplayBuffer(len(x), {"x": x.shape[1:]}, x.device, prioritized=True)
    buffer.add(x=x)
    return buffer


def accelerate_in_place(write):
    return accelerated(lambda x, i: write(x.clone(), i, create_updates(x, i)))


# Keys start with the op name in the error message. Values are a function of a table and an index, and the index length.
CALLS = {
    "gather_rows": (mg.gather_rows, BLOCK_LENGTH),
    "gather_rows, no columns": (lambda x, i: mg.gather_rows(x[:, :0], i), BLOCK_LENGTH),
    "gather_nd": (lambda x, i: mg.gather_nd(x.T, create_index_pairs(i)), BLOCK_LENGTH),
    "index_select": (lambda x, i: mg.index_select(x.T, 1, i), BLOCK_LENGTH),
    "gather": (lambda x, i: mg.gather(x, 0, i[:, None]), BLOCK_LENGTH),
    "embedding": (lambda x, i: mg.embedding(i, x), BLOCK_LENGTH),
    "embedding, max_norm": (lambda x, i: mg.embedding(i, x.clone(), max_norm=1.0), BLOCK_LENGTH),
    "embedding_bag": (lambda x, i: embedding_bag(i[None], x), BLOCK_LENGTH),
    "scatter_rows, one block": (lambda x, i: mg.scatter_rows(x, i, create_updates(x, i)), BLOCK_LENGTH),
    "scatter_rows, merged": (lambda x, i: mg.scatter_rows(x, i, create_updates(x, i), "mean"), MERGE_LENGTH),
    "scatter_rows, radix": (lambda x, i: mg.scatter_rows(x, i, create_updates(x, i), "mean"), RADIX_LENGTH),
    "scatter_rows, overwrite": (lambda x, i: mg.scatter_rows(x, i, create_updates(x, i)), RADIX_LENGTH),
    "scatter_rows, privatized": (
        lambda x, i: mg.scatter_rows(x[:, :2], i, create_updates(x, i)[:, :2], "add"),
        MERGE_LENGTH,
    ),
    "scatter_nd, fixed point": (
        lambda x, i: mg.scatter_nd(x.T.contiguous(), create_index_pairs(i), i * 0.0, "add"),
        RADIX_LENGTH,
    ),
    "scatter_nd, atomic": (
        lambda x, i: mg.scatter_nd(x.T.contiguous(), create_index_pairs(i), i * 0.0, "max"),
        RADIX_LENGTH,
    ),
    "index_add": (lambda x, i: mg.index_add(x, 0, i, create_updates(x, i)), BLOCK_LENGTH),
    "scatter_add": (lambda x, i: mg.scatter_add(x, 0, i[:, None], create_updates(x, i)), BLOCK_LENGTH),
    "IndexPlan": (lambda x, i: mg.gather_rows(x, mg.IndexPlan(i, len(x))), BLOCK_LENGTH),
    "gather_reduce, sources": (lambda x, i: mg.gather_reduce(x, i, i * 0, len(x)), BLOCK_LENGTH),
    "gather_reduce, targets": (lambda x, i: mg.gather_reduce(x, i * 0, i, len(x)), BLOCK_LENGTH),
    "sapply": (lambda x, i: mg.sapply(lambda k, x: x[k], i, x), BLOCK_LENGTH),
    "__getitem__": (lambda x, i: create_buffer(x)[i]["x"], BLOCK_LENGTH),
    "__setitem__": (lambda x, i: create_buffer(x).__setitem__(i, {"x": create_updates(x, i)}), BLOCK_LENGTH),
    "update_priorities": (lambda x, i: create_buffer(x).update_priorities(i, i * 0.0), MERGE_LENGTH),
    "x[index], accelerated": (accelerated(lambda x, i: x[i]), RADIX_LENGTH),
    "embedding, accelerated gradient": (
        accelerated(lambda x, i: torch.ops.aten.embedding_dense_backward(create_updates(x, i), i, len(x), -1, False)),
        BLOCK_LENGTH,
    ),
    "index_add, accelerated": (accelerate_in_place(lambda x, i, rows: x.index_add_(0, i, rows)), BLOCK_LENGTH),
    "x[i, j], accelerated": (
        accelerate_in_place(lambda x, i, rows: x.index_put_((i, i * 0), rows[:, 0], True)),
        BLOCK_LENGTH,
    ),
}
UNCAPTURABLE_CALLS = ("__getitem__", "__setitem__", "update_priorities")  # these create their buffer inside the call


def create_operands(name, device, invalid_index=None):
    index = torch.arange(CALLS[name][1], device=device) % ROW_COUNT
    if invalid_index is not None:
        index[-2] = invalid_index
    return torch.arange(ROW_COUNT * 16.0, device=device).view(ROW_COUNT, 16) % 5, index


def get_op_pattern(name):
    return re.escape(name.rpartition(", ")[0] or name)


@pytest.mark.parametrize("name", CALLS)
def test_checked_calls_raise_and_later_calls_are_correct(device, name):
    call = CALLS[name][0]
    expected = call(*create_operands(name, "cpu"))
    for run in (call, mg.capture(call))[: 1 if name in UNCAPTURABLE_CALLS else 2]:
        with mg.checked():
            for invalid_index in (ROW_COUNT, -ROW_COUNT - 1, 2**32, -(2**63)):
                for _ in range(2):
                    torch.testing.assert_close(run(*create_operands(name, device)), expected, check_device=False)
                with pytest.raises(IndexError, match=f"{get_op_pattern(name)}: index {invalid_index} "):
                    run(*create_operands(name, device, invalid_index))
            torch.testing.assert_close(run(*create_operands(name, device)), expected, check_device=False)


def test_invalid_offsets_in_a_checked_replay(device):
    table, index = torch.ones(4, 2, device=device), torch.arange(4, device=device)
    pool = mg.capture(lambda offsets: embedding_bag(index, table, offsets, mode="sum")[:, 0])
    with mg.checked():
        for _ in range(2):
            assert pool(index[:3]).tolist() == [1, 1, 2]
        with pytest.raises(ValueError, match="must not decrease"):
            pool(index[[0, 2, 1]])
        assert pool(index[[0, 2, 2]]).tolist() == [2, 0, 2]


def trigger_device_assert(name, log_path):
    os.dup2(os.open(log_path, os.O_WRONLY | os.O_CREAT), 2)
    if name == "zero priorities":
        buffer = mg.ReplayBuffer(4, {"x": ()}, "cuda", prioritized=True, eps=0)
        buffer.add(x=1)
        buffer.update_priorities([0], 0)
        buffer.sample(1)
    else:
        CALLS[name][0](*create_operands(name, "cuda", ROW_COUNT))
    torch.cuda.synchronize()


def test_unchecked_calls_trigger_a_device_assert_that_names_the_op(tmp_path):
    patterns = {name: f"{get_op_pattern(name)}: index.* out of bounds" for name in CALLS}
    patterns["zero priorities"] = "sample: nothing to"

    def reports_op_name(name):
        return run_in_subprocess(trigger_device_assert, name, log_path := tmp_path / name) and re.search(
            patterns[name], log_path.read_text()
        )

    with ThreadPoolExecutor(4) as pool:
        assert [
            name
            for name, is_reported in zip(patterns, pool.map(reports_op_name, patterns), strict=True)
            if not is_reported
        ] == []
