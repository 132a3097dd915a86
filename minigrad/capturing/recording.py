"""One recorded call, and what a replay does around its graph."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from minigrad.capturing import graphs, private
from minigrad.capturing.backward import Backward
from minigrad.capturing.guards import Guards
from minigrad.capturing.leaf_gradients import Grads
from minigrad.capturing.optimizers import Steps
from minigrad.capturing.results import Results

MISSED: Any = object()


class Writes(NamedTuple):
    arguments: dict[int, bool]  # the places of those that are written, and whether that advances their version
    bumped: list[Tensor]  # outside tensors whose version advances
    apart: set[int]  # storages that an argument must not share, since the graph only sees its copy


@dataclass(eq=False)
class Recording:
    graph: graphs.Graph
    turns: graphs.Turns
    guards: Guards
    buffers: dict[int, Tensor]  # where the graph reads each argument
    writes: Writes
    steps: Steps
    grads: Grads
    results: Results
    backward: Backward | None
    replays: int = 0

    def __post_init__(self) -> None:
        self._places, self._buffers = list(self.buffers), list(self.buffers.values())
        self.has_effects = bool(self.grads or self.steps or any(self.writes))

    def fits(self, arguments: list[Tensor]) -> bool:
        if not self.has_effects:
            return self.guards.hold()
        return self.grads.fit(arguments) and self.guards.hold() and self.guards.same_layouts()

    def overlaps(self, arguments: list[Tensor]) -> bool:
        storages = {i: private.storage_id(arguments[i]) for i in self._places}
        shared = any(list(storages.values()).count(storages[i]) > 1 for i in self.writes.arguments)
        return shared or not self.writes.apart.isdisjoint(storages.values())

    def replay(self, arguments: list[Tensor]) -> Any:
        """A graph without effects starts before its last guard is checked, and gives MISSED if that fails."""
        with graphs.lock:
            self.turns.take()
            sources = [x.detach() if x.requires_grad else x for x in map(arguments.__getitem__, self._places)]
            if len(sources) == 1:
                self._buffers[0].copy_(sources[0])
            elif sources:
                private.copy_all(self._buffers, sources)
            if self.has_effects:
                self._replay_with_effects(arguments)
            else:
                self.graph.replay()
                if not self.guards.same_layouts():
                    self.graph.faults.clear_records()
                    return MISSED
            result = self.results(arguments, self.backward)
        self.replays += 1
        self.graph.faults.raise_first_error()
        return result

    def _replay_with_effects(self, arguments: list[Tensor]) -> None:
        self.steps.before_replay()
        self.grads.before_replay(arguments)
        self.graph.replay()
        self.steps.after_replay()
        self.grads.after_replay(arguments)
        for i, bumps in self.writes.arguments.items():
            (arguments[i].detach() if bumps else arguments[i].data).copy_(self.buffers[i])
        private.bump_versions(self.writes.bumped)
