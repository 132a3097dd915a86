"""A process that is started without `fork` receives a pickled copy of a buffer."""

import multiprocessing

import pytest
import torch
from torch.utils.data import DataLoader

import minigrad as mg
from tests.minigrad.replay.list_buffer import MIXED_FIELDS, assert_identical, create_random_batch

START_METHODS = [method for method in multiprocessing.get_all_start_methods() if method != "fork"]


@pytest.mark.parametrize("start_method", START_METHODS)
def test_a_data_loader_worker_receives_the_contents(start_method):
    buffer = mg.ReplayBuffer(8, MIXED_FIELDS, "cpu", prioritized=True, beta=0.7)
    buffer.add(**create_random_batch(buffer, 5))
    buffer.update_priorities([0, 3], [2.0, 0.5])
    index = torch.tensor([4, 0, 2])
    captured_module, plan = mg.capture(torch.nn.Linear(2, 2)), mg.IndexPlan(index, 5)
    options = {"num_workers": 1, "timeout": 300, "multiprocessing_context": start_method}
    loader = DataLoader([(buffer, captured_module, plan)], batch_size=None, collate_fn=read_contents, **options)
    (actual,) = loader
    assert_identical(actual, read_contents((buffer, captured_module, plan)))


def read_contents(item):
    buffer, module, plan = item
    return buffer.state_dict(), module.state_dict(), mg.gather_rows(buffer[:]["obs"], plan)
