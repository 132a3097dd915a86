"""`ReplayBuffer`: adding, indexing, argument checks and serialization."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import minigrad as mg
from minigrad.replay import serialization
from tests.minigrad.replay.list_buffer import ID_FIELDS, MIXED_FIELDS, ListBuffer, assert_identical, create_random_batch

pytestmark = pytest.mark.kernels


def create_filled_buffer(device, item_count=5, capacity=8, fields=MIXED_FIELDS, **options):
    buffer = mg.ReplayBuffer(capacity, fields, device, **options)
    buffer.add(**create_random_batch(buffer, item_count))
    return buffer


@given(data=st.data(), capacity=st.sampled_from([1, 7, 16, 40]), prioritized=st.booleans())
def test_any_sequence_of_calls_matches_the_oracle(device, data, capacity, prioritized):
    fields = {"obs": (3,), "done": ((), torch.bool)}
    buffer, oracle = mg.ReplayBuffer(capacity, fields, device, prioritized=prioritized), ListBuffer(capacity)
    for call in ["add", *data.draw(st.lists(st.sampled_from(["add", "setitem", "update"]), max_size=3))]:
        size = len(oracle.items)
        if call == "add":
            batch = create_random_batch(buffer, data.draw(st.integers(1, 2 * capacity + 3)))
            buffer.add(**batch)
            oracle.add(batch)
            continue
        index = data.draw(st.lists(st.integers(-size, size - 1), min_size=1, max_size=9))
        if call == "setitem":
            new_slots = list(range(size, data.draw(st.integers(size, capacity))))
            index = data.draw(st.permutations(index + new_slots + new_slots[:2]))
            buffer[torch.tensor(index, device=device)] = batch = create_random_batch(buffer, len(index))
            oracle.set_items(index, batch)
        elif prioritized:
            priorities = torch.rand(len(index), device=device) * 3
            buffer.update_priorities(torch.tensor(index, device=device), priorities)
            oracle.update_priorities(index, priorities.tolist())
    state, slots = buffer.state_dict(), range(len(oracle.items))
    assert (len(buffer), state["cursor"]) == (len(slots), oracle.cursor)
    assert_identical(state["fields"], oracle.get_items(slots))
    fields, index, weight = buffer.sample_with_weights(12)
    assert_identical(fields, oracle.get_items(index.tolist()))
    priorities = torch.tensor([oracle.priorities[slot] for slot in slots], dtype=torch.float64)
    if prioritized:
        assert_identical(state["priorities"].double(), priorities)
    mass = (priorities + 1e-6) ** 0.6
    torch.testing.assert_close(weight.cpu(), (mass.min() / mass[index.cpu()]).pow(0.4).float())


@pytest.mark.parametrize(
    "fields",
    [
        MIXED_FIELDS,
        {"frames": ((3, 50, 61), torch.uint8), "wide": ((2100,), torch.float16), "flag": ((), torch.bool)},
        {"none": (0,), "self": 3, "odd": ((5,), torch.int16), "large": ((), torch.uint32)},
        {f"field{i}": ((i % 3,), torch.int32) for i in range(40)},
    ],
    ids=["mixed", "wide", "odd", "many"],
)
def test_fields_round_trip_bitwise(device, fields):
    buffer, oracle = mg.ReplayBuffer(5, fields, device), ListBuffer(5)
    for item_count in (3, 0, 4):
        buffer.add(**(batch := create_random_batch(buffer, item_count)))
        oracle.add({name: x.cpu() for name, x in batch.items()})
    actual = buffer[torch.tensor([4, 0, -1, 2], device=device)]
    assert_identical(actual, oracle.get_items([4, 0, -1, 2]))
    assert list(actual) == list(fields)
    assert all(x.is_contiguous() and x.device == device for x in actual.values())


def test_every_index_type(device):
    buffer = mg.ReplayBuffer(9, ID_FIELDS, device)
    buffer.add(id=(ids := torch.arange(10, 16)))
    matrix = torch.tensor([[0, 5], [-2, 3]])
    for index in (-1, np.int64(2), [3, 3], [], matrix.numpy(), matrix.T, slice(None), slice(1, 99, 2), slice(4, 2)):
        assert_identical(buffer[index]["id"], ids[index])
    for index in (matrix.int().T, matrix[:, 1], matrix[0, 1], matrix[0, :1].expand(3)):
        assert_identical(buffer[index.to(device)]["id"], ids[index])
    assert_identical(buffer[::-1]["id"], ids.flip(0))
    assert [item["id"].item() for item in buffer] == ids.tolist()
    for index in ("id", (0, 1), [0.5], torch.ones(6, dtype=torch.bool, device=device), None):
        with pytest.raises(TypeError, match="the index must be"):
            buffer[index]


def test_setitem_fills_empty_slots(device):
    buffer = mg.ReplayBuffer(8, ID_FIELDS, device)
    buffer[:2] = {"id": [10, 11]}
    buffer[[[3, 2], [3, 0]]] = {"id": [[99, 12], [13, 20]]}
    buffer[4] = {"id": 14}
    buffer[-1:6] = {"id": [24, 15]}
    buffer[[]] = {"id": []}
    buffer.add(id=[16, 17, 18])
    assert buffer[:]["id"].tolist() == [18, 11, 12, 13, 24, 15, 16, 17]


def test_setitem_stores_the_last_of_many_duplicates(device):
    buffer, index = mg.ReplayBuffer(300, ID_FIELDS, device), torch.cat([torch.randperm(290), torch.randint(9, (800,))])
    buffer[index.to(device)] = {"id": torch.arange(len(index), device=device)}
    last_writers = {slot: position for position, slot in enumerate(index.tolist())}
    assert buffer[:]["id"].tolist() == [last_writers[slot] for slot in range(290)]


def test_strided_and_converted_batches(device):
    fields = {"a": (2, 3), "b": ((4,), torch.bfloat16), "c": (), "d": ((4,), torch.int64), "e": ((), torch.float64)}
    buffer = mg.ReplayBuffer(8, fields, device)
    batch = {
        "a": torch.randn(3, 5, 2, device=device, requires_grad=True).permute(1, 2, 0),
        "b": torch.randn(5, 9, device=device, dtype=torch.float64)[:, 1::2],
        "c": torch.tensor(True, device=device).expand(5),
        "d": torch.arange(-9, 12, device=device, dtype=torch.int8)[1:].view(5, 4),
        "e": torch.randn(5, device=device).bfloat16(),
    }
    buffer.add(**batch)
    actual = buffer[:]
    assert_identical(actual, {name: batch[name].to(dtype) for name, (_, dtype) in buffer.fields.items()})
    assert not actual["a"].requires_grad


def test_numpy_list_and_scalar_values(device):
    fields = {"obs": (2,), "act": ((), torch.uint8), "reward": ((), torch.float64), "done": ()}
    buffer, obs = mg.ReplayBuffer(8, fields, device), np.array([0.5, 1.5])
    buffer.add(obs=obs, act=np.int64(255), reward=0.1, done=True)
    obs += 2
    buffer.add(obs=np.broadcast_to(obs[::-1], (2, 2)), act=[1, 2], reward=torch.tensor([3, 4]), done=[False, np.True_])
    buffer.add(obs=[torch.ones(2, device=device)], act=np.array([True]), reward=(5,), done=torch.zeros(1))
    assert {name: x.tolist() for name, x in buffer[:].items()} == {
        "obs": [[0.5, 1.5], [3.5, 2.5], [3.5, 2.5], [1, 1]],
        "act": [255, 1, 2, 1],
        "reward": [0.1, 3, 4, 5],
        "done": [1, 0, 1, 0],
    }


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"exact": torch.zeros(3)}, ValueError, r"'exact'.*needs \[2\], got \[3\]"),
        ({"exact": torch.zeros(2, 1)}, ValueError, r"'exact'.*got \[2, 1\]"),
        ({"exact": 1.0}, ValueError, r"'exact'.*got \[\]"),
        ({"obs": torch.zeros(2, 16)}, ValueError, r"'obs'.*needs \[2, 17\], got \[2, 16\]"),
        ({"exact": None}, ValueError, "'exact' is missing"),
        ({"extra": [1, 2]}, ValueError, "'extra' is unknown"),
        ({"act": [0.5, 1.0]}, TypeError, "'act' has dtype torch.int64, to which torch.float64"),
        ({"done": [0, 2]}, TypeError, "'done' has dtype torch.bool"),
        ({"exact": [1j, 2j]}, TypeError, "complex128"),
        ({"image": np.full((2, 2, 3, 4), 256)}, ValueError, "cannot hold 256"),
        ({"act": np.array([0, 2**63], np.uint64)}, ValueError, f"cannot hold {2**63}"),
        ({"act": ["a", "b"]}, TypeError, "'act' must be a tensor, an array or numbers"),
        ({"act": [[1], [2, 3]]}, TypeError, "'act' must be a tensor, an array or numbers"),
        ({"exact": torch.ones(2).to_sparse()}, TypeError, "dense"),
    ],
)
def test_an_invalid_batch_changes_nothing(device, overrides, error, message):
    buffer = create_filled_buffer(device)
    before = buffer.state_dict()
    batch = {name: x for name, x in (create_random_batch(buffer, 2) | overrides).items() if x is not None}
    with pytest.raises(error, match=message):
        buffer.add(**batch)
    with pytest.raises(error, match=message):
        buffer[[0, 5]] = batch
    assert_identical(buffer.state_dict(), before)


@pytest.mark.parametrize("on_device", [False, True])
def test_an_invalid_index_is_reported_and_changes_nothing(device, on_device):
    buffer = create_filled_buffer(device, fields=ID_FIELDS)
    before, convert = buffer.state_dict(), (lambda x: torch.tensor(x, device=device)) if on_device else list
    with mg.checked() if on_device else torch.no_grad():
        for invalid_index in (5, -6, 2**40):
            with pytest.raises(
                IndexError, match=f"__getitem__: index {invalid_index} is out of bounds .* 5 filled slots"
            ):
                buffer[convert([0, invalid_index])]
        for index, message in [([5, 8], "8 is out of bounds"), ([5, -6], "-6 is out"), ([5, 5, 7], "7 would leave")]:
            with pytest.raises(IndexError, match=f"__setitem__: index {message}"):
                buffer[convert([0, *index])] = create_random_batch(buffer, len(index) + 1)
        with pytest.raises(IndexError, match="would leave"):
            buffer[6:7] = {"id": [1]}
        assert_identical(buffer.state_dict(), before)
        buffer[convert([5])] = {"id": [1]}
    assert len(buffer) == 6


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ((0, ID_FIELDS), {}, ValueError, "capacity"),
        ((1e6, ID_FIELDS), {}, TypeError, "capacity"),
        ((4, {}), {}, ValueError, "at least one field"),
        ((4, ["obs"]), {}, TypeError, "fields must map"),
        ((4, {"obs": (-1,)}), {}, ValueError, "'obs'"),
        ((4, {"obs": torch.int64}), {}, TypeError, "'obs'"),
        ((4, {"obs": ((), torch.complex64)}), {}, TypeError, "'obs'"),
        ((4, {"obs": ((), np.float32)}), {}, TypeError, "'obs' needs a torch dtype"),
        ((4, ID_FIELDS), {"alpha": 0.5}, ValueError, "alpha needs prioritized"),
        ((4, ID_FIELDS), {"prioritized": True, "alpha": 5}, ValueError, "alpha must be from 0 to 4"),
        ((4, ID_FIELDS), {"prioritized": True, "beta": float("nan")}, ValueError, "beta"),
        ((4, ID_FIELDS), {"prioritized": True, "eps": "1"}, TypeError, "eps"),
    ],
)
def test_invalid_constructor_arguments(args, options, error, message):
    with pytest.raises(error, match=message):
        mg.ReplayBuffer(*args, **options)


def copy_through_file(buffer, device):
    torch.save(buffer.state_dict(), file := io.BytesIO())
    file.seek(0)
    other = create_filled_buffer(device, 8, fields=dict(reversed(MIXED_FIELDS.items())), prioritized=buffer.prioritized)
    other.load_state_dict(torch.load(file, weights_only=True))
    return other


@pytest.mark.parametrize(("item_count", "prioritized"), [(0, True), (5, True), (11, False)])
def test_a_copy_behaves_like_the_original(device, monkeypatch, item_count, prioritized):
    monkeypatch.setattr(serialization, "CHUNK_BYTES", 300)
    buffer = create_filled_buffer(
        device, item_count, **({"prioritized": True, "alpha": 1, "beta": 0.7, "eps": 0.5} if prioritized else {})
    )
    if prioritized and item_count:
        buffer.update_priorities([0, 1], [9.0, 2.0])
        buffer.update_priorities([0], [3.0])
    moved = copy_through_file(copy_through_file(buffer, "cpu"), device)
    batch, results = create_random_batch(buffer, 2), []
    for candidate in (copy.deepcopy(buffer), pickle.loads(pickle.dumps(buffer)), moved, buffer):
        candidate.add(**batch)
        torch.manual_seed(1)
        results.append((candidate.state_dict(), candidate.sample_with_weights(9)))
    assert_identical(results[:-1], results[-1:] * 3)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda state: state.pop("priorities"),
        lambda state: state.update(capacity=9),
        lambda state: state.update(cursor=4),
        lambda state: state.update(beta=-1.0),
        lambda state: state["priorities"][-1:].fill_(torch.nan),
        lambda state: state["fields"].pop("exact"),
        lambda state: state["fields"].update(exact=torch.zeros(3)),
        lambda state: state["fields"].update(exact=torch.zeros(2, dtype=torch.float64)),
    ],
)
def test_a_mismatched_state_changes_nothing(device, corrupt):
    buffer = create_filled_buffer(device, prioritized=True)
    state = create_filled_buffer(device, 3, prioritized=True).state_dict()
    before = buffer.state_dict()
    corrupt(state)
    with pytest.raises(ValueError, match="load_state_dict"):
        buffer.load_state_dict(state)
    assert_identical(buffer.state_dict(), before)


def test_results_are_copies_and_a_buffer_from_inference_mode_is_writable(device):
    with torch.inference_mode():
        buffer = mg.ReplayBuffer(2, ID_FIELDS, device, prioritized=True)
        buffer.add(id=[1, 2])
    items, state = buffer[:], buffer.state_dict()
    buffer.add(id=[3, 4])
    buffer.update_priorities(0, 5)
    assert items["id"].tolist() == state["fields"]["id"].tolist() == [1, 2]
    assert state["priorities"].tolist() == [1, 1]


def test_packed_transitions_are_split_inside_capture(device):
    packed, sizes = torch.arange(120.0, device=device).view(20, 6), {"obs": 3, "act": 2, "reward": 1}
    buffer = mg.ReplayBuffer(20, {name: (size,) for name, size in sizes.items()}, device)
    buffer.add(**dict(zip(sizes, packed.split([3, 2, 1], dim=1), strict=True)))
    read_index, read_constant_index = mg.capture(lambda index: buffer[index]), mg.capture(lambda: buffer[[19, 0, 7, 7]])
    for index in ([19, 0, 7, 7], [1, 2, 3, 4], [19, 0, 7, 7], [19, 0, 7, 7]):
        expected = {"obs": packed[index, :3], "act": packed[index, 3:5], "reward": packed[index, 5:]}
        assert_identical(read_index(torch.tensor(index, device=device)), expected)
        assert_identical(read_constant_index()["act"], packed[[19, 0, 7, 7], 3:5])


def test_a_compiled_function_can_use_a_buffer(device):
    buffer = mg.ReplayBuffer(4, ID_FIELDS, device)

    @torch.compile(backend="eager")
    def step(ids):
        buffer.add(id=ids + 1)
        return buffer[ids % 2]["id"] * 2, buffer.sample(3)["id"]

    for start in (0, 2):
        items, sampled = step(torch.arange(start, start + 2, device=device))
        assert items.tolist() == [2, 4] and 1 <= sampled.min() <= sampled.max() <= start + 2
