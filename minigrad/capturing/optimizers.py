"""Lets PyTorch's optimizers be recorded as they are: with the rate as a number, and step counts on the host.

While a step is recorded, its groups read both from the device. Before each replay the device's copies catch up.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, Optimizer

from minigrad.capturing import graphs, private
from minigrad.capturing.errors import refusal

Group = dict[str, Any]


def is_pytorchs(x: Any) -> bool:
    return x.__module__.startswith("torch.optim.")


def _fuses(optimizer: Optimizer, group: Group) -> bool:
    """Whether the group can take the fused kernel, which is the quickest and the only SGD that reads a device rate."""
    wanted = group.get("fused") is not False or isinstance(optimizer, SGD)
    real = all(p.is_floating_point() for p in group["params"])
    return isinstance(optimizer, (Adam, SGD)) and wanted and real and not group["differentiable"]


def _adaptable(optimizer: Optimizer, group: Group) -> bool:
    stock = is_pytorchs(type(optimizer).step) and all(map(graphs.on_device, group["params"]))
    return stock and (_fuses(optimizer, group) or "capturable" in group)


def follows_rate(optimizer: Optimizer, group: Group) -> bool:
    """Whether one recording serves every value of `group["lr"]`."""
    return _adaptable(optimizer, group) and not isinstance(group["lr"], Tensor)


@dataclass
class _Rate:
    group: Group
    value: Any  # what `tensor` holds
    tensor: Tensor


class Steps:
    """The steps that one recording holds. It is made beforehand, so that its tensors lie outside the graph."""

    def __init__(self, optimizers: list[Optimizer], device: torch.device) -> None:
        groups = [(optimizer, group) for optimizer in optimizers for group in optimizer.param_groups]
        self._rates = {
            id(group): _Rate(group, group["lr"], torch.full((), group["lr"], dtype=torch.float32, device=device))
            for optimizer, group in groups
            if follows_rate(optimizer, group)
        }
        self._counts = [
            count
            for optimizer, group in groups
            if _adaptable(optimizer, group)
            for p in group["params"]
            if isinstance(count := optimizer.state.get(p, {}).get("step"), Tensor) and count.device != p.device
        ]
        self._copies = torch.empty(len(self._counts), dtype=torch.float32, device=device)
        self._twins = dict(zip(map(id, self._counts), self._copies.unbind(), strict=True))
        self._advanced: list[Tensor] = []  # a count, once for each time that the graph advances it
        self._versions: list[int] | None = None
        self._one = torch.ones((), device="cpu")
        self._undo: list[Callable[[], None]] = []
        self.tensors = [self._copies, *(rate.tensor for rate in self._rates.values())]

    def __bool__(self) -> bool:
        return bool(self._rates or self._advanced)

    def before_step(self, optimizer: Optimizer) -> None:
        self.refuse_new_rates()
        for group in filter(partial(_adaptable, optimizer), optimizer.param_groups):
            if id(group) in self._rates:
                self._set(group, "lr", self._rates[id(group)].tensor)
            if _fuses(optimizer, group):
                self._set(group, "fused", True)
                self._set(group, "foreach", False)
            if "capturable" in group:
                self._set(group, "capturable", True)
            for p in group["params"]:
                state = optimizer.state.get(p, {})
                if id(state.get("step")) in self._twins:
                    self._set(state, "step", self._twins[id(state["step"])])
                if any(isinstance(x, Tensor) and x.device != p.device for x in state.values()):
                    name = type(optimizer).__name__
                    raise refusal(f"steps {name}, whose state is partly on the CPU", "Give it capturable=True.")

    def after_step(self, optimizer: Optimizer) -> None:
        self.restore()
        counts = [(p, state.get("step")) for p, state in optimizer.state.items()]
        self._advanced += [count for p, count in counts if id(count) in self._twins and p.grad is not None]

    def restore(self) -> None:
        while self._undo:
            self._undo.pop()()

    def refuse_new_rates(self) -> None:
        changed = [rate for rate in self._rates.values() if rate.group["lr"] is not rate.value]
        for rate in changed:
            rate.group["lr"] = rate.value
        if changed:
            raise refusal("sets the learning rate", "Step the scheduler, or set the rate, between calls.")

    def _set(self, holder: dict[str, Any], key: str, value: Any) -> None:
        self._undo.append(partial(holder.__setitem__, key, holder[key]))
        holder[key] = value

    def before_replay(self) -> None:
        for rate in self._rates.values():
            if (value := rate.group["lr"]) is not rate.value:
                rate.tensor.fill_(value)
                rate.value = None if isinstance(value, Tensor) else value
        if self._advanced and list(map(private.version, self._advanced)) != self._versions:
            self._copies.copy_(torch.stack(self._counts), non_blocking=True)

    def after_replay(self) -> None:
        if self._advanced:
            private.add_all(self._advanced, self._one, alpha=1.0)
            self._versions = list(map(private.version, self._advanced))
