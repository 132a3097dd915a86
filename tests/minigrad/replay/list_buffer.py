"""A pure-Python oracle for `ReplayBuffer`, and the fields and batches that the tests share."""

import torch

MIXED_FIELDS = {
    "obs": (17,),
    "image": ((2, 3, 4), torch.uint8),
    "act": ((), torch.int64),
    "done": ((), torch.bool),
    "half": ((3,), torch.bfloat16),
    "exact": ((), torch.float64),
}
ID_FIELDS = {"id": ((), torch.int64)}


def create_random_batch(buffer, *batch_shape):
    """Return a tensor of shape `(*batch_shape, *shape)` for each field, on the device of `buffer`."""
    batch = {}
    for name, (shape, dtype) in buffer.fields.items():
        x = torch.randn(batch_shape + shape, dtype=torch.float64)
        batch[name] = (x if dtype.is_floating_point else x > 0 if dtype == torch.bool else (x * 99).long()).to(dtype)
    return {name: x.to(buffer.device) for name, x in batch.items()}


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False, equal_nan=True)


class ListBuffer:
    def __init__(self, capacity):
        self.capacity, self.items, self.priorities, self.cursor, self.max_priority = capacity, {}, {}, 0, 1.0

    def add(self, batch):
        for values in zip(*batch.values(), strict=True):
            self.items[self.cursor] = dict(zip(batch, values, strict=True))
            self.priorities[self.cursor] = self.max_priority
            self.cursor = (self.cursor + 1) % self.capacity

    def set_items(self, index, batch):
        size = len(self.items)
        for position, slot in enumerate(index):
            slot += size * (slot < 0)
            self.items[slot] = {name: x[position] for name, x in batch.items()}
            self.priorities.setdefault(slot, self.max_priority)
        if size < self.capacity:
            self.cursor = len(self.items) % self.capacity

    def update_priorities(self, index, priorities):
        self.priorities |= {slot % len(self.items): priority for slot, priority in zip(index, priorities, strict=True)}
        self.max_priority = max(self.max_priority, *self.priorities.values())

    def get_items(self, index):
        items = [self.items[slot % len(self.items)] for slot in index]
        return {name: torch.stack([item[name] for item in items]) for name in items[0]}
