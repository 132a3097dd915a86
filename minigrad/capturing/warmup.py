"""The plain call that comes before a recording. It compiles kernels, makes lazy state, and shows what to guard."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from minigrad.capturing import graphs, guards, private, pytree
from minigrad.capturing.observer import Observer, ancestors, global_hooks, has_address
from minigrad.capturing.reachable_state import Reach


class Rehearsal:
    def __init__(self, roots: list[Any]) -> None:
        self._roots, self._thread = roots, threading.get_ident()
        self._owners = self._hooked = WeakIdKeyDictionary()
        self._objections: list[str] = []

    def run(self, call: Callable[[], Any]) -> Any:
        before, observer = self.reach(), Observer()
        stored = {id(x): x for x in before.stored()}
        with observer.watching():
            result = call()
        outputs: list[Tensor] = []
        pytree.flatten(result, outputs, pytree.RESULTS)
        self._owners = observer.owners
        self.leaves = WeakIdKeyDictionary({x: None for x in observer.operands if x.requires_grad})
        self.leaves.update(observer.grads)
        if observer.differentiated:
            self._hooked = self.leaves
        self.generators = [x for x in observer.generators.values() if x.device.type != "cpu"]
        self.devices = observer.devices | {x.device for x in outputs if graphs.on_device(x)}

        after = self.reach()
        # A list that the function appends to would never look the same twice.
        logs = {key for key, place in before.places.items() if guards.has_changed(place)}
        self.guards = guards.Guards(place for key, place in after.places.items() if key not in logs)
        self._same_layouts = private.layout_check([x for x in after.tensors if x.is_leaf and has_address(x)])
        if any(id(x) not in stored and observer.is_live(x) for x in after.stored()):
            self._objections.append("it stores a tensor that needs a gradient")
        if observer.uses_reference:
            self._objections.append("Triton is not installed, and minigrad's reference path synchronizes with the host")
        self._watch_backward([x for x in outputs if observer.is_live(x)], observer)
        return result

    def _watch_backward(self, live: list[Tensor], observer: Observer) -> None:
        self.differentiable, objections = bool(live), self._objections
        if live and (observer.manages_autograd or any("Checkpoint" in node.name() for node in ancestors(live))):
            objections.append("it uses checkpointing or `torch.func`, and its backward pass starts outside")

        def note_order(_: Any) -> None:
            if torch.is_grad_enabled() and not objections:
                objections.append("its results are differentiated twice")

        for node in {x.grad_fn for x in live if x.grad_fn}:
            node.register_prehook(note_order)

    def reach(self) -> Reach:
        return Reach([*self._roots, *self._owners, *global_hooks().values(), *private.hooks(self._hooked)])

    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [x for x in self._owners if isinstance(x, torch.optim.Optimizer)]

    def fits(self) -> bool:
        """Whether a call would now do what this one did. Libraries keep handles for each thread, so it must be ours."""
        return self._thread == threading.get_ident() and self.guards.hold() and self._same_layouts()

    def objection(self) -> str | None:
        """Why the call has to stay plain: a replay could not give its gradients, or a graph cannot hold its ops."""
        return next(iter(self._objections), None)
