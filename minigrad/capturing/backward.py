"""Gradients of a replay's results, for a backward pass that starts outside the captured function."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from minigrad.capturing import graphs, private
from minigrad.capturing.errors import CaptureError
from minigrad.capturing.leaf_gradients import Leaf, copies
from minigrad.capturing.observer import ancestors

Grads = Sequence[Tensor | None]
Recorded = tuple[graphs.Graph, list[Tensor], Grads]  # with the gradients that it reads, and those that it makes


class Backward:
    """Keeps the recording's autograd graph, whose saved tensors each replay fills anew.

    Each subset of the results that gets gradients has its own CUDA graph, recorded when it is first needed. Where that
    fails, autograd runs the pass itself.
    """

    def __init__(self, outputs: list[Tensor], leaves: list[Leaf], saved: list[Tensor], turns: graphs.Turns) -> None:
        """`saved` are the outside tensors that the pass reads, which autograd then checks for changes."""
        nodes = ancestors(outputs)
        reached = {id(node.variable) for node in nodes if hasattr(node, "variable")}
        self._leaves = [leaf for leaf in leaves if id(leaf.twin) in reached]
        # Recorded attention keeps its seed on the device, where a backward pass outside a graph would crash on it.
        self._only_in_graphs = any("Attention" in node.name() for node in nodes)
        self._outputs, self._saved, self._turns = outputs, saved, turns
        self._graphs: dict[tuple[bool, ...], Recorded | None] = {}
        self._token: Callable[[], Any] = type(None)
        self.given_up = False

    def busy(self) -> bool:
        """Whether a backward pass may still need what the last replay saved."""
        return self._token() is not None

    def attach(self, results: list[Tensor], arguments: list[Tensor]) -> tuple[Tensor, ...]:
        token = torch.empty(0, device="cpu")  # autograd drops it when no backward pass can come any more
        self._token = weakref.ref(token.untyped_storage())
        inputs = [arguments[x] if isinstance(x, int) else x for x, _, _ in self._leaves]
        with torch.enable_grad():
            return _Replayed.apply((self, results, [token, *self._saved]), *inputs)

    def __call__(self, given: Grads) -> Grads:
        if torch.is_grad_enabled():
            self._give_up("has no second derivatives")
        present, grads = tuple(x is not None for x in given), [x for x in given if x is not None]
        if not grads or not self._leaves:
            return [None] * len(self._leaves)
        with graphs.lock:
            return self._run(present, grads)

    def _run(self, present: tuple[bool, ...], grads: list[Tensor]) -> Grads:
        self._turns.take()
        if present not in self._graphs:
            self._graphs[present] = self._record(present)
        if recorded := self._graphs[present]:
            graph, buffers, found = recorded
            private.copy_all(buffers, grads)
            graph.replay()
            graph.faults.raise_first_error()
        elif self._only_in_graphs:
            self._give_up("has a backward pass that cannot be recorded")
        else:
            with graphs.aside(grads[0].device):
                found = self._differentiate(present, grads)
        made = iter(copies([x for x in found if x is not None]))
        return [None if x is None else next(made) for x in found]

    def _give_up(self, reason: str) -> NoReturn:
        self.given_up = True
        raise CaptureError(f"this replay {reason}. Call the function again: such calls now run plainly.")

    def _differentiate(self, present: tuple[bool, ...], grads: list[Tensor]) -> Grads:
        outputs = [x for x, wanted in zip(self._outputs, present, strict=True) if wanted]
        twins = [leaf.twin for leaf in self._leaves]
        with torch.autograd.set_multithreading_enabled(False):
            return torch.autograd.grad(outputs, twins, grads, retain_graph=True, allow_unused=True)

    def _record(self, present: tuple[bool, ...]) -> Recorded | None:
        buffers = [torch.empty_like(x) for x, wanted in zip(self._outputs, present, strict=True) if wanted]
        graph = graphs.Graph(buffers[0].device, rehearsed=False)
        try:
            found = graph.record(lambda: self._differentiate(present, buffers))
        except RuntimeError:
            return None
        return graph, buffers, found


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Backward, list[Tensor], list[Tensor]], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.replayer, results, saved = call
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # raises if they were changed or freed
        return None, *ctx.replayer(grads)
