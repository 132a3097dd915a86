"""The outside tensors that gradients reach: how a recording borrows them, and what a replay does to their `.grad`."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import repeat
from operator import attrgetter, is_
from typing import NamedTuple

import torch
from torch import Tensor

from minigrad.capturing import private
from minigrad.capturing.errors import refusal
from minigrad.capturing.observer import Observer

_grad = attrgetter("grad")


class Leaf(NamedTuple):
    tensor: Tensor | int  # or the place of an argument
    twin: Tensor  # the recording's
    before: Tensor | None  # stands for the gradient that it came with


def with_grad_like(twin: Tensor, x: Tensor) -> Tensor | None:
    twin.requires_grad_(x.requires_grad)
    if x.is_leaf and x.grad is not None:
        if x.grad.layout != torch.strided:
            raise refusal("has sparse gradients", "Use dense ones.")
        twin.grad = torch.empty_like(x.grad)
    return twin.grad


@contextmanager
def borrowed(leaves: Sequence[Leaf], hooks: bool) -> Iterator[None]:
    """Make each tensor a fresh leaf on the same memory, and leave in its twin what became of that leaf.

    An earlier result may keep a tensor's gradient accumulator alive, which is tied to a stream that cannot record.
    """
    torch.clear_autocast_cache()  # a cached copy of a weight would be frozen into the graph, or outlive it
    with ExitStack() as stack:
        for x, twin, _ in leaves:
            if isinstance(x, Tensor):
                private.swap(x, twin)
                stack.callback(private.swap, x, twin)
                for name in private.TENSOR_HOOKS if hooks and x.requires_grad else ():
                    if found := getattr(x, name):
                        setattr(x, name, found)
        stack.callback(torch.clear_autocast_cache)
        yield


class Grads:
    """A gradient that the function reads is copied in, and back. One that it makes is lent without a copy.

    If a lent gradient is still held elsewhere when the next replay is due, `kept` says so: that replay must not run.
    """

    def __init__(self, leaves: Sequence[Leaf], observer: Observer, lend: bool) -> None:
        self._watched: list[Tensor | int] = []
        self._absent: list[bool] = []
        self._read: list[tuple[Tensor | int, Tensor]] = []
        self._updated: list[tuple[Tensor | int, Tensor]] = []
        self._cleared: list[Tensor | int] = []
        self._owners: list[Tensor | int] = []
        self._made: list[Tensor] = []
        for leaf in leaves:
            self._sort(leaf, observer)
        self.tensors = [x for x in (*self._watched, *self._cleared, *self._owners) if isinstance(x, Tensor)]
        self.buffers = [x for _, x in self._read]
        self._for_arguments = any(type(x) is int for x in (*self._watched, *self._cleared, *self._owners))
        self._lend = lend and not self._for_arguments
        self._storages = list(map(private.storage_id, self._made))
        self._holders: tuple[int, int] | None = None

    def __bool__(self) -> bool:
        return bool(self._watched or self._cleared or self._owners)

    def _sort(self, leaf: Leaf, observer: Observer) -> None:
        x, twin, before = leaf
        after, twin.grad = twin.grad, None
        used = observer.grads.get(x if isinstance(x, Tensor) else twin)
        memory = None if before is None else observer.memory(before)
        updated = before is not None and (private.version(before) > 0 or bool(memory and memory.written))
        if used is None and after is before and not updated:
            return
        if after is not None and (after.layout != torch.strided or after.requires_grad):
            raise refusal("leaves a sparse or a differentiable `.grad`", "Use dense gradients, and `autograd.grad`.")
        read = before is not None and (updated or bool(memory and memory.read) or (after is not before and not used))
        if read or before is None or after is before:
            self._watched.append(x)
            self._absent.append(before is None)
        if before is not None and read:
            self._read.append((x, before))
            self._updated += [(x, before)] * updated
        if after is None and before is not None:
            self._cleared.append(x)
        elif after is not None and after is not before:
            self._owners.append(x)
            self._made.append(after)

    def _resolved(self, leaves: list[Tensor | int], arguments: list[Tensor]) -> list[Tensor]:
        return [arguments[x] if type(x) is int else x for x in leaves] if self._for_arguments else leaves  # type: ignore

    def fit(self, arguments: list[Tensor]) -> bool:
        """Whether the same leaves come with a gradient as when it was recorded."""
        if not self._watched:
            return True
        return list(map(is_, map(_grad, self._resolved(self._watched, arguments)), repeat(None))) == self._absent

    def _count(self) -> tuple[int, int]:
        """The references to the lent gradients and their memory, and how many of them are some leaf's `.grad`."""
        references = sum(map(sys.getrefcount, self._made)) + sum(map(private.storage_users, self._storages))
        return references, sum(map(is_, map(_grad, self._owners), self._made))

    def kept(self) -> bool:
        if self._holders is None:
            return False
        references, attached = self._count()
        return references > self._holders[0] + self._holders[1] * attached

    def before_replay(self, arguments: list[Tensor]) -> None:
        if self._read:
            owners = self._resolved([x for x, _ in self._read], arguments)
            private.copy_all(self.buffers, [x.grad.detach() for x in owners])  # type: ignore[union-attr]

    def after_replay(self, arguments: list[Tensor]) -> None:
        if self._updated:
            owners = self._resolved([x for x, _ in self._updated], arguments)
            private.copy_all([x.grad.detach() for x in owners], [x for _, x in self._updated])  # type: ignore[union-attr]
        for x in self._resolved(self._cleared, arguments):
            x.grad = None
        if self._lend and self._holders is None and self._made:
            alone = self._count()[0]
            self._attach(self._owners, self._made)  # type: ignore[arg-type]
            self._holders = alone, (self._count()[0] - alone) // len(self._made)
        elif not self._lend:
            self._attach(self._resolved(self._owners, arguments), copies(self._made))
        elif not all(map(is_, map(_grad, self._owners), self._made)):
            self._attach(self._owners, self._made)  # type: ignore[arg-type]

    @staticmethod
    def _attach(owners: list[Tensor], grads: list[Tensor]) -> None:
        for x, grad in zip(owners, grads, strict=True):
            x.grad = grad


def copies(tensors: list[Tensor]) -> list[Tensor]:
    """In one launch where their dtypes allow."""
    if len(tensors) < 2 or any([x.is_sparse for x in tensors]):
        return [x.clone() for x in tensors]
    made = list(map(torch.empty_like, tensors))
    private.copy_all(made, tensors)
    return made
