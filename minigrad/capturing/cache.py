"""Decides for each call whether it replays, is recorded, is rehearsed or just runs."""

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from operator import call
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from minigrad.acceleration import overrides
from minigrad.capturing import graphs, private, pytree
from minigrad.capturing.observer import global_hooks
from minigrad.capturing.recorder import LARGEST_HOST_ARGUMENT, record
from minigrad.capturing.recording import MISSED, Recording
from minigrad.capturing.warmup import Rehearsal
from minigrad.core import private as torch_private
from minigrad.core import router
from minigrad.kernels.runtime import index_errors
from minigrad.kernels.runtime.locks import create_lock

WORTHWHILE = 16  # replays that repay a recording
MOST_PATIENCE = 256
IN_FLIGHT = 2  # forward passes that may wait for their backward pass; later ones run plainly

_running = threading.local()  # a captured function that another one calls becomes part of that one's graph

_SETTINGS: tuple[Callable[[], Any], ...] = (
    torch.is_grad_enabled,
    torch.is_inference_mode_enabled,
    torch.get_default_dtype,
    index_errors.is_checked_mode,
    overrides.is_enabled,
    private.function_modes,
    *private.BACKEND_SETTINGS,
)
# Each of these has to see the function's ops.
_BYSTANDERS: tuple[Any, ...] = (torch.is_anomaly_enabled, private.saved_tensor_hooks, partial(vars, _running))


def signature(device: int, outline: Hashable, tensors: list[Tensor]) -> Hashable:
    """None if there is a tensor that cannot be copied into a graph."""
    key = [device, outline, *map(call, _SETTINGS), *global_hooks()]
    if torch_private.is_any_autocast_enabled():
        key += [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cuda", "cpu")]
    for x in tensors:
        if x.layout is not torch.strided or x.is_nested or x.is_meta:
            return None
        key += x.shape, x.stride(), x.dtype, x.device, x.requires_grad and 1 + x.is_leaf
        if not graphs.on_device(x) and x.numel() <= LARGEST_HOST_ARGUMENT:
            key.append(repr(x.tolist()))
    if len(tensors) > 1 and len(set(ids := list(map(id, tensors)))) < len(ids):
        key += map(ids.index, ids)
    return tuple(key)


class Cache:
    """A signature may have several recordings, such as one for `train()` and one for `eval()`.

    Work that is thrown away raises `_patience`: the plain calls that a signature makes before it is rehearsed.
    """

    def __init__(self, fn: Callable[..., Any], size: int) -> None:
        self._fn, self._size, self._lock = fn, size, create_lock(blocks_fork=False)
        self._recordings: dict[Hashable, list[Recording]] = {}
        self._rehearsals: list[tuple[Hashable, Rehearsal]] = []
        self._used: dict[Recording, int] = {}
        self._waited: Counter[int] = Counter()
        self._patience = self._wasted = self._on_host = self._plain_calls = 0
        self._changed: list[str] = []
        self._lend = True
        self.calls = self.replays = 0

    def __len__(self) -> int:
        return len(self._used)

    def clear(self) -> None:
        with self._lock:
            self._rehearsals.clear()
            self._drop(list(self._used))
            self._patience = self._wasted = 0

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any], is_method: bool = False) -> Any:
        if is_compiling():
            return self._fn(*args, **kwargs)
        self.calls += 1
        if (device := graphs.idle_device()) is None or not router.is_eager() or any(map(call, _BYSTANDERS)):
            return self._fn(*args, **kwargs)
        tensors: list[Tensor] = []
        outline = pytree.flatten_call((pytree.Same(args[0]), *args[1:]) if is_method else args, kwargs, tensors)
        if self._on_host and not any(map(graphs.on_device, tensors)):
            self._on_host -= 1
            return self._fn(*args, **kwargs)
        if (key := signature(device, outline, tensors)) is None:
            return self._fn(*args, **kwargs)
        with self._lock:
            result = self._replay(key, tensors) or self._prepare(
                key, outline, tensors, partial(self._fn, *args, **kwargs)
            )
        return self._fn(*args, **kwargs) if result is MISSED else result[0]

    def _replay(self, key: Hashable, tensors: list[Tensor]) -> Any:
        """The result in a tuple; None if a recording is wanted; MISSED if this call should just run."""
        busy = 0
        for recording in self._recordings.get(key, ()):
            if not recording.fits(tensors):
                continue
            if backward := recording.backward:
                if backward.given_up:
                    return self._plain("a replay could not give its gradients")
                if backward.busy():
                    busy += 1
                    continue
            if recording.has_effects:
                if tensors and recording.overlaps(tensors):
                    return self._plain("an argument shares memory with a tensor that it writes")
                if recording.grads.kept():
                    self._lend = False
                    self._drop([recording])
                    return None
            if (result := recording.replay(tensors)) is not MISSED:
                self.replays += 1
                self._used[recording] = self.calls
                if recording.replays == WORTHWHILE:
                    self._patience, self._wasted = self._patience // 2, 0
                return (result,)
        return self._plain("many forward passes wait for one backward pass") if busy >= IN_FLIGHT else None

    def _prepare(self, key: Hashable, outline: Hashable, tensors: list[Tensor], plain: Callable[[], Any]) -> Any:
        if any([x.guards.forget_deleted() for x in self._recordings.get(key, ())]):
            return self._replay(key, tensors) or self._prepare(key, outline, tensors, plain)
        self._drop([x for x in self._recordings.get(key, ()) if x.guards.outlived()])
        seen = next((x for of, x in self._rehearsals if of == key and x.fits()), None)
        if seen is None and self._waited[hash(key)] < self._patience:
            if len(self._waited) > 4096:
                self._waited.clear()
            self._waited[hash(key)] += 1
            what = f"`{self._changed[0]}` keeps" if self._changed else "its arguments' shapes, numbers or objects keep"
            return self._plain(f"{what} changing; a graph follows only the values of GPU tensors")
        if seen and (objection := seen.objection()):
            return self._plain(objection)
        _running.inside = True
        try:
            if seen is None:
                return (self._rehearse(key, outline, plain),)
            recorded = self._record(key, outline, tensors, seen)
        finally:
            del _running.inside
        return (recorded and self._replay(key, tensors)) or MISSED

    def _plain(self, reason: str) -> Any:
        self._plain_calls += 1
        if self._plain_calls == MOST_PATIENCE > self.replays:
            message = f"capture: most calls of this function run plainly, because {reason}"
            warnings.warn(message, RuntimeWarning, stacklevel=5)
        return MISSED

    def _rehearse(self, key: Hashable, outline: Hashable, plain: Callable[[], Any]) -> Any:
        del self._waited[hash(key)]
        seen = Rehearsal([self._fn, *pytree.objects(outline)])
        result = seen.run(plain)
        if not seen.devices:
            self._on_host = MOST_PATIENCE  # then look again, in case a model has moved
            return result
        self._rehearsals.append((key, seen))
        if len(self._rehearsals) > self._size:
            stale_key, stale = self._rehearsals.pop(0)
            self._waste(stale.guards.changed() if stale_key == key else [])
        return result

    def _record(self, key: Hashable, outline: Hashable, tensors: list[Tensor], seen: Rehearsal) -> bool:
        try:
            recording = record(self._fn, outline, tensors, seen, self._lend)
        except torch.OutOfMemoryError:
            recording = None
        self._rehearsals.remove((key, seen))
        if recording is None:  # a graph cannot use the allocator's cached memory, so a plain call may still fit
            self._drop(list(self._used))
            graphs.free_memory()
            self._patience = min(2 * self._patience + 1, MOST_PATIENCE)
            return False
        if len(self._used) >= self._size:
            self._drop([min(self._used, key=self._used.__getitem__)])
        self._recordings.setdefault(key, []).insert(0, recording)
        self._used[recording] = self.calls
        return True

    def _drop(self, recordings: list[Recording]) -> None:
        """Empties the list too, so that their memory can be returned here."""
        if not recordings:
            return
        rests = {key: [x for x in found if x not in recordings] for key, found in self._recordings.items()}
        self._recordings = {key: rest for key, rest in rests.items() if rest}
        while recordings:
            del self._used[recordings[-1]]
            if recordings[-1].replays < WORTHWHILE:
                self._waste(recordings[-1].guards.changed())
            recordings.pop()
        graphs.free_memory()

    def _waste(self, changed: list[str]) -> None:
        self._wasted += 1
        self._changed = changed or self._changed
        if self._wasted > 4:
            self._patience = min(2 * self._patience + 1, MOST_PATIENCE)
