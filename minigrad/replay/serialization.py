"""The `state_dict` of a replay buffer: tensors and numbers that do not depend on the storage layout."""

import io
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from minigrad.kernels.replay.storage import CURSOR, SETTINGS, SIZE, ReplayStorage, StorageLayout
from minigrad.replay.inputs import check_priorities, parse_integer, parse_setting

SETTING_NAMES = ("alpha", "beta", "eps", "largest_priority")  # the keys of `SETTINGS`
CHUNK_BYTES = 2**26  # bounds the temporary GPU memory of a copy between devices


def _iterate_chunks(storage: ReplayStorage, fields: Mapping[str, Tensor], size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield pairs of corresponding chunks: a view of the first `size` slots of `storage`, and a view of `fields`."""
    chunk_rows = max(CHUNK_BYTES // storage.layout.row_bytes, 1)
    for field, view in zip(storage.layout.fields, storage.view_fields(storage.rows[:size]), strict=True):
        yield from zip(view.split(chunk_rows), fields[field.name].detach().split(chunk_rows), strict=True)


def export_state(storage: ReplayStorage) -> dict[str, Any]:
    layout, counters = storage.layout, storage.counters.tolist()
    size = counters[SIZE]
    fields = {name: torch.empty(size, *shape, dtype=dtype, device="cpu") for name, shape, dtype in layout.fields}
    for storage_chunk, state_chunk in _iterate_chunks(storage, fields, size):
        state_chunk.copy_(storage_chunk)
    state = {"capacity": layout.capacity, "cursor": counters[CURSOR], "fields": fields}
    if layout.levels:
        state["priorities"] = storage.priorities[:size].to("cpu", copy=True)
        state |= zip(SETTING_NAMES, storage.tree[: len(SETTINGS)].tolist(), strict=True)
    return state


def _check_keys(label: str, mapping: Any, expected_keys: list[str]) -> None:
    if not isinstance(mapping, Mapping) or set(mapping) != set(expected_keys):
        actual = list(mapping) if isinstance(mapping, Mapping) else type(mapping).__name__
        raise ValueError(f"{label} must have the keys {expected_keys}, got {actual}")


def _check_tensor(label: str, x: Any, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    if not isinstance(x, Tensor) or x.layout != torch.strided or x.is_meta:
        raise TypeError(f"{label} must be a dense tensor that is not on the meta device, got {type(x).__name__}")
    if x.shape != shape or x.dtype != dtype:
        raise ValueError(f"{label} must be {dtype} of shape {list(shape)}, got {x.dtype} of shape {list(x.shape)}")


def check_state(op_name: str, layout: StorageLayout, state: Mapping[str, Any]) -> int:
    """Raise TypeError or ValueError unless `state` matches `layout`. Return its number of items."""
    capacity, priority_keys = layout.capacity, ["priorities", *SETTING_NAMES] if layout.levels else []
    _check_keys(f"{op_name}: state", state, ["capacity", "cursor", "fields", *priority_keys])
    _check_keys(f"{op_name}: state['fields']", state["fields"], [field.name for field in layout.fields])
    if state["capacity"] != capacity:
        raise ValueError(f"{op_name}: state['capacity'] must be {capacity}, got {state['capacity']}")
    first_field = state["fields"][layout.fields[0].name]
    size = len(first_field) if isinstance(first_field, Tensor) and first_field.ndim else 0
    for name, shape, dtype in layout.fields:
        _check_tensor(f"{op_name}: field {name!r}", state["fields"][name], (size, *shape), dtype)
    cursor = parse_integer(f"{op_name}: state['cursor']", state["cursor"], 0)
    if cursor >= capacity or size not in (cursor, capacity):
        raise ValueError(f"{op_name}: state['cursor'] = {cursor} is invalid for {size} items and capacity {capacity}")
    if layout.levels:
        _check_tensor(f"{op_name}: state['priorities']", state["priorities"], (size,), torch.float32)
        check_priorities(op_name, state["priorities"])
        for name in SETTING_NAMES:
            parse_setting(op_name, name, state[name])
    return size


def restore_state(storage: ReplayStorage, state: Mapping[str, Any], size: int) -> None:
    """Load everything except the priorities. The writes are in place, so captured CUDA graphs stay valid."""
    for storage_chunk, state_chunk in _iterate_chunks(storage, state["fields"], size):
        storage_chunk.copy_(state_chunk)
    storage.counters[CURSOR], storage.counters[SIZE] = int(state["cursor"]), size
    if storage.layout.levels:
        storage.tree.zero_()
        for setting, name in zip(SETTINGS, SETTING_NAMES, strict=True):
            storage.tree[setting] = float(state[name])


def encode_state(state: Mapping[str, Any]) -> bytes:
    torch.save(state, file := io.BytesIO())
    return file.getvalue()


def decode_state(data: bytes) -> dict[str, Any]:
    return torch.load(io.BytesIO(data), weights_only=True)
