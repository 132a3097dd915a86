"""Records one call. The function's Python runs but none of its GPU work, so a failure can be undone."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from minigrad.capturing import graphs, private, pytree
from minigrad.capturing.backward import Backward
from minigrad.capturing.errors import CaptureError, refusal
from minigrad.capturing.guards import Guards
from minigrad.capturing.leaf_gradients import Grads, Leaf, borrowed, with_grad_like
from minigrad.capturing.observer import Observer, has_address, version
from minigrad.capturing.optimizers import Steps
from minigrad.capturing.reachable_state import Place
from minigrad.capturing.recording import Recording, Writes
from minigrad.capturing.results import Results
from minigrad.capturing.side_effects import Review
from minigrad.capturing.warmup import Rehearsal

LARGEST_HOST_ARGUMENT = 64  # elements; shapes and single numbers are part of the signature

_ADVICE = {
    "between CPU and CUDA": ("copies between the CPU and the GPU", "Move the tensor to the GPU beforehand."),
    "stream is capturing": ("waits for the GPU, perhaps for a shape that depends on data", "Do that part outside it."),
    "set_current_seed": ("seeds a generator", "Seed it between calls."),
}


def _layout(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.dtype, x.requires_grad, x.data_ptr()


def _contents(tree: Any) -> Any:
    tensors: list[Tensor] = []
    return pytree.flatten(tree, tensors), list(map(pytree.Same, tensors))


def record(fn: Callable[..., Any], outline: Any, arguments: list[Tensor], seen: Rehearsal, lend: bool) -> Recording:
    """`lend` allows the graph's own gradients to serve as `.grad`."""
    if len(seen.devices) > 1:
        raise refusal("uses several GPUs", "Capture each GPU's part on its own.")
    with torch.inference_mode(False), torch.no_grad():
        recorder = _Recorder(arguments, seen)
    try:
        recorder.run(fn, outline)
        return recorder.finish(lend)
    except BaseException as error:
        recorder.undo()
        if isinstance(error, (CaptureError, torch.OutOfMemoryError)) or not isinstance(error, Exception):
            raise
        known = (found for text, found in _ADVICE.items() if text in str(error))
        raise refusal(*next(known, ("fails while it is recorded", f"The error: {error!r}"))) from error


class _Recorder:
    def __init__(self, arguments: list[Tensor], seen: Rehearsal) -> None:
        (self._device,) = seen.devices
        self._arguments, self._seen, self._reach = arguments, seen, seen.reach()
        self._review = Review(self._reach)
        self._steps = Steps(seen.optimizers(), self._device)
        self._observer = Observer(self._steps)
        self._graph = graphs.Graph(self._device, seen.generators)
        self._saved: set[int] = set()  # the storages that a backward pass reads

        for x in arguments:
            if not graphs.on_device(x) and (x.numel() > LARGEST_HOST_ARGUMENT or x.requires_grad):
                raise refusal("takes a CPU tensor and works on the GPU", "Move the tensor to the GPU before the call.")
        places = {id(x): i for i, x in enumerate(arguments)}
        copies = {i: arguments[i].clone() for i in places.values()}
        self._inputs = [copies[places[id(x)]] for x in arguments]
        self._buffers = {i: x.data for i, x in copies.items() if graphs.on_device(x)}
        self._leaves = [
            Leaf(i, x, with_grad_like(x, arguments[i])) for i, x in copies.items() if arguments[i].requires_grad
        ]
        for x in {id(x): x for x in (*self._reach.tensors, *seen.leaves)}.values():
            if (x.requires_grad or x in seen.leaves) and has_address(x) and graphs.on_device(x):
                twin = x.data  # with a version of its own
                self._leaves.append(Leaf(x, twin, with_grad_like(twin, x)))

    def undo(self) -> None:
        self._steps.restore()
        self._review.undo()

    def run(self, fn: Callable[..., Any], outline: Any) -> None:
        observer, saved = self._observer, self._saved
        args, kwargs = call = pytree.rebuild(outline, iter(self._inputs))

        def pack(x: Tensor) -> Tensor:
            """Autograd skips its check of versions for a packed tensor, which every replay would fail."""
            saved.add(private.storage_id(x) if has_address(x) else 0)
            return x.detach()

        def work() -> Any:
            with ExitStack() as stack:
                if self._seen.differentiable:
                    stack.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x))
                stack.enter_context(observer.watching())
                return fn(*args, **kwargs)

        watched = [x for x in (*self._inputs, *self._reach.tensors) if has_address(x)]
        # In a backward pass that starts outside, the real leaves run their own hooks.
        with borrowed(self._leaves, hooks=not self._seen.differentiable):
            layouts, versions, given = list(map(_layout, watched)), list(map(version, watched)), _contents(call)
            result = self._graph.record(work)
            self._steps.refuse_new_rates()
            self._places = self._review.steady(observer)
            if list(map(_layout, watched)) != layouts:
                raise refusal(
                    "changes the shape, the memory or `requires_grad` of an argument or an outside tensor",
                    "Write to it with `copy_`, or work on `x.detach()`.",
                )
            if _contents(call) != given:
                raise refusal("changes a list, a dict or a dataclass among its arguments", "Work on a copy.")
            self._results = Results(result, observer, self._reach.met)
            before = *zip(watched, versions, strict=True), *observer.operands.items()
            self._bumped = {id(x) for x, was in before if version(x) != was}

    def finish(self, lend: bool) -> Recording:
        for x, twin, _ in self._leaves:
            if twin.grad is not None and not (self._arguments[x] if isinstance(x, int) else x).is_leaf:
                raise refusal("sends gradients back into a graph that was built outside it", "Detach that tensor.")
        grads = Grads(self._leaves, self._observer, lend)
        outside, guards = self._outside(self._places)
        self._results.settle(self._inputs, outside)
        live, borrowed_ones = self._results.live, {id(leaf.tensor) for leaf in self._leaves}
        unforeseen = any(x.requires_grad and id(x) not in borrowed_ones for x in outside)
        if (unforeseen and (live or self._observer.differentiated)) or (live and not self._seen.differentiable):
            raise refusal("builds a different autograd graph on each call", "Let every call do the same.")
        turns = graphs.Turns(self._device, [*self._buffers.values(), *grads.buffers, *self._steps.tensors])
        saved = [x for x in outside if private.storage_id(x) in self._saved and id(x) not in self._bumped]
        backward = Backward(live, self._leaves, saved, turns) if live else None
        writes = self._writes(outside, grads)
        return Recording(self._graph, turns, guards, self._buffers, writes, self._steps, grads, self._results, backward)

    def _outside(self, places: list[Place]) -> tuple[list[Tensor], Guards]:
        """The tensors on the device that the graph may use and did not allocate."""
        observer, reach = self._observer, self._reach
        ours = *self._inputs, *self._steps.tensors, *(leaf.before for leaf in self._leaves if leaf.before is not None)
        own = {x.untyped_storage().data_ptr() for x in ours}

        def is_outside(address: int) -> bool:
            return bool(address) and address not in own and not self._graph.owns(address)

        kept = [m.storage() for m in observer.memories if m.on_device and not m.made and is_outside(m.address)]
        if any(storage is None for storage in kept):
            raise refusal("frees a tensor that it reads", "Keep the tensor, and update it in place with `copy_`.")
        replaced = {id(x) for place in reach.places.values() for x in place.held}
        replaced -= {id(x) for place in reach.places.values() for x in place.now()}
        near = {id(x): x for x in (*observer.operands, *reach.tensors) if has_address(x) and id(x) not in replaced}
        used = [x for x in near.values() if is_outside(x.untyped_storage().data_ptr())]
        outside = [x for x in used if graphs.on_device(x)]
        on_host = [x for x in used if not graphs.on_device(x) and (memory := observer.memory(x)) and memory.read]
        self._graph.kept = [*kept, *(x.untyped_storage() for x in outside)]
        leaves = [x for x in outside if x.requires_grad and observer.differentiated]
        return outside, Guards(places, outside, [*on_host, *reach.arrays], leaves)

    def _writes(self, outside: list[Tensor], grads: Grads) -> Writes:
        def written(x: Tensor) -> bool:
            return id(x) in self._bumped or bool((memory := self._observer.memory(x)) and memory.written)

        arguments = {i: id(self._inputs[i]) in self._bumped for i in self._buffers if written(self._inputs[i])}
        changed = list(filter(written, outside))
        bumped = [x for x in changed if id(x) in self._bumped or (x.requires_grad and self._steps)]  # fused steps don't
        apart = set(map(private.storage_id, outside if arguments else (*changed, *grads.tensors)))
        return Writes(arguments, bumped, apart)
