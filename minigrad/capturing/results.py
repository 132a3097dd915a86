"""Turns the tensors that a recording returned into one call's results, which no later call overwrites."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from minigrad.capturing import private, pytree
from minigrad.capturing.backward import Backward
from minigrad.capturing.errors import refusal
from minigrad.capturing.leaf_gradients import copies
from minigrad.capturing.observer import Observer, has_address

Source = Callable[[list[Tensor], list[Tensor]], Tensor]  # of the arguments and the copies


class Results:
    """An argument or an outside tensor is returned as itself, and a view of one as a view. The rest are copied."""

    def __init__(self, result: Any, observer: Observer, known: dict[int, Any]) -> None:
        """Call it while the leaves are borrowed. `known` has the objects that were there before the call."""
        found: list[Tensor] = []
        self._outline = pytree.flatten(result, found, pytree.RESULTS)
        for x in pytree.objects(self._outline):
            if id(x) not in known:
                raise refusal(f"returns a {type(x).__name__}", "Return tensors in tuples, lists, dicts or dataclasses.")
        if not all(map(has_address, found)):
            raise refusal("returns a sparse tensor", "Return dense ones.")
        spent = {id(x): x.detach() for x in found if x.grad_fn and not observer.is_live(x)}
        self._found = [spent.get(id(x), x) for x in found]
        self.live = list({id(x): x for x in self._found if x.grad_fn}.values())

    def settle(self, inputs: list[Tensor], outside: list[Tensor]) -> None:
        self._copied = [x.detach() for x in self.live]
        sources: dict[int, Source] = {id(x): _copy(i) for i, x in enumerate(self.live)}
        storages = set(map(private.storage_id, outside))
        for x in self._found:
            if id(x) not in sources:
                sources[id(x)] = self._source(x, inputs, storages)
        self._sources = [sources[id(x)] for x in self._found]
        self._single = self._outline is None and len(self._copied) == 1 and not self.live

    def _source(self, x: Tensor, inputs: list[Tensor], outside: set[int]) -> Source:
        for i, given in enumerate(inputs):
            if x is given:
                return lambda arguments, _: arguments[i]
            if private.storage_id(x) == private.storage_id(given) and x.dtype == given.dtype and not x.is_conj():
                return _view(i, given.stride(), x)
        if private.storage_id(x) in outside:
            return lambda *_: x
        self._copied.append(x.detach())
        return _copy(len(self._copied) - 1)

    def __call__(self, arguments: list[Tensor], backward: Backward | None) -> Any:
        if self._single:
            return self._copied[0].clone()
        made = copies(self._copied)
        if backward:
            made[: len(self.live)] = backward.attach(made[: len(self.live)], arguments)
        return pytree.rebuild(self._outline, iter([source(arguments, made) for source in self._sources]))


def _copy(i: int) -> Source:
    return lambda _, made: made[i]


def _view(i: int, strides: tuple[int, ...], x: Tensor) -> Source:
    def view(arguments: list[Tensor], _: list[Tensor]) -> Tensor:
        given = arguments[i]
        if given.stride() != strides:
            return x.clone()
        return given.detach().as_strided(x.shape, x.stride(), given.storage_offset() + x.storage_offset())

    return view
