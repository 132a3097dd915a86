"""Refuses the effects on the host that a replay would leave out and the next call would depend on."""

import pickle
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from minigrad.capturing import guards, private
from minigrad.capturing.errors import refusal
from minigrad.capturing.observer import Observer
from minigrad.capturing.pytree import is_value
from minigrad.capturing.reachable_state import ABSENT, CONTAINERS, Place, Reach, contents


def _state(source: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    """How to get and set the state of a generator of random numbers."""
    if isinstance(source, np.random.Generator):
        bits = source.bit_generator
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    if hasattr(source, "getstate"):
        return source.getstate, source.setstate
    return source.get_state, source.set_state


def _image(state: Any) -> bytes:
    return state.numpy().tobytes() if isinstance(state, Tensor) else pickle.dumps(state)


class Review:
    """Made before a recording. Unless `undo` is called, the recording's Python effects are those of its call."""

    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self._undo = {key: guards.undo(place) for key, place in reach.places.items()}
        self._entries = {key: self._entries_of(place) for key, place in reach.places.items()}
        self._schedulers = [(vars(x), dict(vars(x))) for x in reach.met.values() if isinstance(x, LRScheduler)]
        sources = [("torch", torch.default_generator), ("random", random), ("numpy.random", np.random)]
        sources += [
            (name, x) for name, x in reach.sources if not isinstance(x, torch.Generator) or x.device.type == "cpu"
        ]
        self._random = [(name, *_state(x), _state(x)[0]()) for name, x in sources]
        for x in reach.met.values():
            if isinstance(x, nn.Module) and (
                isinstance(x, nn.parallel.DistributedDataParallel) or private.is_sharded(x)
            ):
                raise refusal("runs a module under DDP or FSDP", "For DDP, wrap the captured module instead.")
        if reach.iterators and "next" in reach.user_names:
            raise refusal(f"takes items from an iterator (`{reach.iterators[0]}`)", "Pass each item as an argument.")

    def _entries_of(self, place: Place) -> list[Place]:
        """These stand in for a dict in which the function changes only some keys."""
        if place.key is not ABSENT or not isinstance(place.holder, dict):
            return []
        read = self._reach.user_names
        items = dict.items(place.holder)
        return [Place(place.holder, key, place.name, key in read and is_value(x), [x]) for key, x in items]

    def undo(self) -> None:
        for key, place in self._reach.places.items():
            if guards.has_changed(place):
                self._undo[key]()
        for state, before in self._schedulers:
            state.update(before)
        for _, _, put, state in self._random:
            put(state)

    def steady(self, observer: Observer) -> list[Place]:
        """The places to guard: all but those that the function only writes to."""
        for name, get, _, state in self._random:
            if _image(get()) != _image(state):
                raise refusal(f"uses the CPU's random numbers (`{name}`)", "Draw them on the GPU, or pass them in.")
        if any(state.get("last_epoch") != before.get("last_epoch") for state, before in self._schedulers):
            raise refusal("steps a learning-rate scheduler", "Step it between calls.")
        steady = []
        for key, whole in self._reach.places.items():
            for place in (whole, *self._entries[key]) if guards.has_changed(whole) else (whole,):
                if guards.has_changed(place):
                    self._refuse_if_read(place, observer)
                else:
                    steady.append(place)
        return steady

    def _refuse_if_read(self, place: Place, observer: Observer) -> None:
        tensors = [x for x in guards.lost(place) if isinstance(x, Tensor)]
        if any((memory := observer.memory(x)) and memory.read for x in tensors):
            raise refusal(f"replaces a tensor that it reads (`{place.name}`)", "Update it in place, with `copy_`.")
        indexed = type(place.holder) is list and f"{place.name.rpartition('.')[2]}[]" in self._reach.user_names
        is_input = place.is_input or (indexed and all(map(is_value, place.holder)))
        if is_input and not tensors and not self._was_renewed(place):
            raise refusal(f"changes a Python value that it reads (`{place.name}`)", "Change it between calls.")

    def _was_renewed(self, place: Place) -> bool:
        """Whether a container gave way to one that holds what it did at first, as in `GradScaler.update`."""
        first = [self._reach.places.get((id(x), ABSENT)) for x in place.held]
        held = [x and list(map(id, x.held)) for x in first]
        return held == [list(map(id, contents(x))) if isinstance(x, CONTAINERS) else False for x in place.now()]
