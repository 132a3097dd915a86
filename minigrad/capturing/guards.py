"""Checks that what a recording took for granted still holds. They run on every replay, so all loops are in C."""

import gc
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import call, is_
from types import CellType
from typing import Any

import numpy as np
from torch import Tensor

from minigrad.capturing import private
from minigrad.capturing.pytree import fingerprint, is_value
from minigrad.capturing.reachable_state import ABSENT, CONTAINERS, Place

LARGEST_HOST_VALUE = 1 << 16  # bytes that are compared on each call


def _equal(a: Any, b: Any) -> bool:
    return a is b or (is_value(a) and is_value(b) and fingerprint(a) == fingerprint(b))


def has_changed(place: Place) -> bool:
    now = place.now()
    return len(now) != len(place.held) or not all(map(_equal, now, place.held))


def lost(place: Place) -> list[Any]:
    """The objects that the place held and no longer does."""
    now = set(map(id, place.now()))
    return [x for x in place.held if id(x) not in now and not is_value(x)]


def _was_deleted(place: Place) -> bool:
    if place.key is ABSENT:
        return type(place.holder) is CellType and bool(place.held) and not place.now()
    return place.key not in place.holder and "__builtins__" in place.holder


def undo(place: Place) -> Callable[[], None]:
    """A function that gives the place its present contents back."""
    holder, key = place.holder, place.key
    if key is not ABSENT:
        return partial(holder.__setitem__, key, holder[key]) if key in holder else partial(holder.pop, key, None)
    if type(holder) is CellType and place.held:
        return partial(setattr, holder, "cell_contents", place.held[0])
    if not isinstance(holder, CONTAINERS):
        return lambda: None
    saved: Any = dict(holder) if isinstance(holder, dict) else list(holder)

    def restore() -> None:
        holder.clear()
        holder.update(saved) if isinstance(holder, (dict, set)) else holder.extend(saved)

    return restore


def _probe(x: Tensor | np.ndarray) -> Callable[[], Any]:
    if isinstance(x, np.ndarray):
        return x.tobytes
    if x.nbytes <= LARGEST_HOST_VALUE:  # NumPy may write to it, which leaves the version as it was
        return x.detach().tolist if not x.is_floating_point() else lambda: repr(x.tolist())
    return lambda: x.is_inference() or private.version(x)


class Guards:
    """`tensors` are on the device, and may take new values. The graph freezes `on_host`, and the hooks of `leaves`."""

    def __init__(
        self,
        places: Iterable[Place],
        tensors: Sequence[Tensor] = (),
        on_host: Iterable[Tensor | np.ndarray] = (),
        leaves: Sequence[Tensor] = (),
    ) -> None:
        self._watch(places)
        self._tensors, self._addresses = tensors, list(map(private.address, tensors))
        self.same_layouts = private.layout_check(tensors)
        self._probes = [_probe(x) for x in on_host if isinstance(x, Tensor) or x.nbytes <= LARGEST_HOST_VALUE]
        self._probes += [partial(private.hooks, leaves)] * bool(leaves)
        self._values = list(map(call, self._probes))

    def _watch(self, places: Iterable[Place]) -> None:
        self._places = sorted(places, key=lambda place: place.key is not ABSENT)
        self._wholes = [place.holder for place in self._places if place.key is ABSENT]
        self._dicts = [place.holder for place in self._places if place.key is not ABSENT]
        self._keys = [place.key for place in self._places if place.key is not ABSENT]
        self._held = [x for place in self._places for x in place.held]

    def forget_deleted(self) -> bool:
        """Stop watching variables that were deleted, if any: a plain call could only fail, and a replay needs none."""
        rest = [place for place in self._places if not _was_deleted(place)]
        if deleted := len(rest) < len(self._places):
            self._watch(rest)
        return deleted

    def hold(self) -> bool:
        """Everything but `same_layouts`, which a caller may check while the GPU works."""
        now = gc.get_referents(*self._wholes)
        now += map(dict.get, self._dicts, self._keys)
        if len(now) != len(self._held):
            return False
        if not all(map(is_, now, self._held)):
            if not all(map(_equal, now, self._held)):
                return False
            self._held = now
        if list(map(private.address, self._tensors)) != self._addresses:
            return False
        return not self._probes or list(map(call, self._probes)) == self._values

    def changed(self) -> list[str]:
        return [place.name for place in self._places if has_changed(place)]

    def outlived(self) -> bool:
        """Whether a tensor or another object was replaced. Unlike a flag or a number, it is not expected back."""
        moved = list(map(private.address, self._tensors)) != self._addresses
        return moved or any(map(lost, self._places))
