"""`ReplayBuffer`: argument checks, and dispatch to the kernels or to the reference implementation."""

from collections.abc import Callable, Mapping
from functools import partial, wraps
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from minigrad.core import router
from minigrad.core.dtypes import INDEX_DTYPES
from minigrad.core.lazy import LazyModule
from minigrad.kernels.replay.storage import (
    ALPHA,
    BETA,
    EPS,
    MAX_PRIORITY,
    SIZE,
    ReplayStorage,
    StorageLayout,
    run_to_completion,
)
from minigrad.kernels.runtime.index_errors import INTERPRETED, is_checked_mode, launch_with_error_record
from minigrad.kernels.runtime.locks import create_lock
from minigrad.replay import inputs, reference, serialization
from minigrad.replay.inputs import check_priorities, check_slots, is_capturing

_priority_kernels = LazyModule("minigrad.kernels.replay.last_writer")
_write_kernels = LazyModule("minigrad.kernels.replay.write")
_read_kernels = LazyModule("minigrad.kernels.replay.read")


def _run_exclusively[**P, R](method: Callable[P, R]) -> Callable[P, R]:
    """Make `method` hold the buffer's lock, and exclude it from torch.compile's tracing.

    `torch.compiler.disable` takes seconds to import, so it is applied only during compilation.
    """

    @wraps(method)
    def call_method(*args: P.args, **kwargs: P.kwargs) -> R:
        if is_compiling():
            return torch.compiler.disable(call_with_lock)(*args, **kwargs)
        return call_with_lock(*args, **kwargs)

    def call_with_lock(*args: Any, **kwargs: Any) -> R:
        # In Python 3.14, `with lock` leaks the lock if a signal handler raises right after `__enter__`.
        lock = args[0]._lock
        try:
            lock.acquire()
            return method(*args, **kwargs)
        finally:
            try:  # noqa: SIM105 (a signal handler could raise inside `suppress`, before the release)
                lock.release()
            except RuntimeError:  # `acquire` was interrupted while it waited for another thread
                pass

    return call_method


class Sample(NamedTuple):
    """The result of `ReplayBuffer.sample_with_weights(n)`.

    Attributes:
        fields: a tensor of shape `(n, *shape)` for each field name.
        index: int64 of shape `(n,)`, the slot of each item.
        weight: float32 of shape `(n,)`, the importance weight of each item.
    """

    fields: dict[str, Tensor]
    index: Tensor  # type: ignore[assignment]
    weight: Tensor


class ReplayBuffer:
    """A ring buffer of items with named fields, sampled uniformly or by priority.

    Its cursor, size and priorities are device tensors, so its methods can be captured in a CUDA graph. An invalid index
    or priority in a GPU tensor is a device-side assert; inside `minigrad.checked()` it raises as documented below.

    Args:
        capacity: the number of slots. Once all are filled, each new item replaces the oldest.
        fields: for each name, the shape of one item's value, or `(shape, dtype)`. The default dtype is float32.
        device: the device of the storage. Default: PyTorch's default device.
        prioritized: whether to sample an item with probability proportional to `(priority + eps) ** alpha`.
        alpha: the priority exponent, from 0 to 4. Default: 0.6.
        beta: the exponent of the importance weights. Default: 0.4.
        eps: added to each priority, so that an item of priority 0 can be sampled. Default: 1e-6.

    Raises:
        TypeError: if an argument has the wrong type, or a field has an unsupported dtype.
        ValueError: if a number is out of range, `fields` is empty, or `alpha`, `beta` or `eps` is passed without
            `prioritized=True`.
    """

    def __init__(
        self,
        capacity: int,
        fields: Mapping[str, Any],
        device: torch.device | str | int | None = None,
        *,
        prioritized: bool = False,
        alpha: float | None = None,
        beta: float | None = None,
        eps: float | None = None,
    ) -> None:
        capacity = inputs.parse_integer("ReplayBuffer: capacity", capacity, 1)
        settings = {MAX_PRIORITY: 1.0}
        for setting, value, default in (ALPHA, alpha, 0.6), (BETA, beta, 0.4), (EPS, eps, 1e-6):
            name = serialization.SETTING_NAMES[setting]
            if value is not None and not prioritized:
                raise ValueError(f"ReplayBuffer: {name} needs prioritized=True")
            settings[setting] = inputs.parse_setting("ReplayBuffer", name, default if value is None else value)
        self._device = torch.empty(0, device=device).device
        layout = StorageLayout(capacity, inputs.parse_fields(fields), self._device, bool(prioritized))
        self._storage, self._field_names, self._lock = ReplayStorage(layout), tuple(fields), create_lock()
        self._uses_kernels = router.HAS_TRITON and self._device.type == ("cpu" if INTERPRETED else "cuda")
        # The size as far as the host knows without synchronizing. Graph replays and `__setitem__` may have raised it.
        self._size_lower_bound = 0
        if prioritized:
            for setting, number in settings.items():
                self._storage.tree[setting] = number

    @property
    def capacity(self) -> int:
        """The number of slots."""
        return self._storage.layout.capacity

    @property
    def fields(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The `(shape, dtype)` of each field."""
        return {name: (shape, dtype) for name, shape, dtype in self._storage.layout.fields}

    @property
    def device(self) -> torch.device:
        """The device of the storage, and of all results."""
        return self._device

    @property
    def prioritized(self) -> bool:
        """Whether items are sampled by priority."""
        return bool(self._storage.layout.levels)

    @property
    def beta(self) -> float:
        """The exponent of the importance weights. A new value also applies to CUDA graphs that are already captured."""
        self._require_priorities("beta", AttributeError)
        return self._storage.tree[BETA].item()

    @beta.setter
    def beta(self, value: float | Tensor) -> None:
        self._require_priorities("beta", AttributeError)
        if isinstance(value, Tensor) and not value.is_cpu and value.numel() == 1:
            self._storage.tree[BETA].copy_(value.detach().reshape(()))
        elif is_capturing(self._device):
            raise RuntimeError(
                "ReplayBuffer.beta: the value would become a constant of the CUDA graph; set beta outside the graph"
            )
        else:
            self._storage.tree[BETA].fill_(inputs.parse_setting("ReplayBuffer", "beta", value))

    @_run_exclusively
    def __len__(self) -> int:
        """Return the number of filled slots. This synchronizes with the GPU, so it cannot be captured."""
        if is_capturing(self._device):
            raise RuntimeError(
                "ReplayBuffer: len(buffer), or a slice that depends on it, would become a constant of the CUDA graph"
            )
        self._size_lower_bound = int(self._storage.counters[SIZE])
        return self._size_lower_bound

    @_run_exclusively
    def add(self, /, **batches: Any) -> None:
        """Append a batch or a single item. New items get the maximum priority stored so far.

        Args:
            **batches: a tensor, array, list or number for every field. Either all have the shape `(n, *shape)`, or all
                have the field's `shape`.

        Raises:
            TypeError: if a value does not convert safely to the field's dtype.
            ValueError: if a field is missing or unknown, a shape is wrong, or an integer is out of the dtype's range.
        """
        storage = self._storage
        batch = inputs.parse_batch("ReplayBuffer.add", storage.layout.fields, batches, None, self._device)
        batch_size = batch[0].shape[0]
        if self._uses_kernels:
            batch_layouts, addresses, _staging = inputs.stage_batch(batch, self._device)
            _write_kernels.launch_add(storage, batch_size, batch_layouts, addresses)
        else:
            reference.add(storage, batch)
        if self._size_lower_bound < storage.layout.capacity and not is_capturing(self._device):
            self._size_lower_bound = min(self._size_lower_bound + batch_size, storage.layout.capacity)

    def sample(self, n: int, *, generator: torch.Generator | None = None) -> dict[str, Tensor]:
        """Sample items independently, with replacement.

        Args:
            n: the number of items.
            generator: a generator on the buffer's device. Default: that device's default generator.

        Returns:
            A tensor of shape `(n, *shape)` for each field name.

        Raises:
            IndexError: if the buffer is empty, or `eps` and every priority are 0.
        """
        return dict(zip(self._field_names, self._sample_tensors(n, generator, False), strict=True))

    def sample_with_weights(self, n: int, *, generator: torch.Generator | None = None) -> Sample:
        """Sample as `sample` does, with the same arguments and errors.

        Returns:
            `Sample(fields, index, weight)`. `index`, of shape `(n,)`, holds the slots. `weight`, of shape `(n,)`, holds
            `(minimum nonzero probability / the item's probability) ** beta`, which is 1 for uniform sampling.
        """
        *fields, index, weight = self._sample_tensors(n, generator, True)
        return Sample(dict(zip(self._field_names, fields, strict=True)), index, weight)

    @_run_exclusively
    def __getitem__(self, index: Any) -> dict[str, Tensor]:
        """Copy the items in filled slots.

        Args:
            index: an integer, a slice, or integers of any shape. A negative index counts from `len(self)`.

        Returns:
            A tensor of shape `(*index.shape, *shape)` for each field name.

        Raises:
            IndexError: if `index` names a slot that is not filled.
            TypeError: if `index` is not a slice and does not convert to int32 or int64.
        """
        op_name, storage = "ReplayBuffer.__getitem__", self._storage
        slots = self._parse_index(op_name, index)
        if self._uses_kernels:
            outputs = self._launch_checked(
                lambda: check_slots(op_name, slots, len(self)), _read_kernels.launch_getitem, storage, slots
            )
        else:
            outputs = reference.getitem(storage, slots)
        return dict(zip(self._field_names, outputs, strict=True))

    @_run_exclusively
    def __setitem__(self, index: Any, batches: Mapping[str, Any]) -> None:
        """Write items to slots. The last duplicate of a slot is stored, and a filled slot keeps its priority.

        Args:
            index: as for `__getitem__`. It may also name empty slots that follow the filled ones without a gap; these
                then count as added.
            batches: a value of shape `(*index.shape, *shape)` for every field.

        Raises:
            IndexError: if `index` is out of bounds, or would leave an empty slot before a filled one.
            TypeError, ValueError: as for `add`.
        """
        op_name, storage = "ReplayBuffer.__setitem__", self._storage
        if not isinstance(batches, Mapping):
            raise TypeError(f"{op_name}: the value must be a dict of fields, got {type(batches).__name__}")
        slots = self._parse_index(op_name, index, self.capacity)
        batch = inputs.parse_batch(op_name, storage.layout.fields, batches, tuple(slots.shape), self._device)
        if self._uses_kernels:
            batch_layouts, addresses, _staging = inputs.stage_batch(batch, self._device)
            self._launch_checked(
                lambda: check_slots(op_name, slots, len(self), self.capacity),
                _write_kernels.launch_setitem,
                storage,
                slots.reshape(-1),
                batch_layouts,
                addresses,
            )
        else:
            reference.setitem(storage, slots, batch)

    @_run_exclusively
    def update_priorities(self, index: Any, priorities: Any) -> None:
        """Set the priorities of filled slots. The last duplicate of a slot is stored.

        Args:
            index: as for `__getitem__`.
            priorities: real numbers of shape `index.shape`, or a scalar for all slots.

        Raises:
            IndexError: if `index` names a slot that is not filled.
            RuntimeError: if the buffer is not prioritized.
            ValueError: if `priorities` has the wrong shape, or a priority is negative or not finite in float32.
        """
        op_name, storage = "ReplayBuffer.update_priorities", self._storage
        self._require_priorities("update_priorities", RuntimeError)
        slots, label = self._parse_index(op_name, index), f"{op_name}: the priorities"
        values = inputs.convert_to_tensor(label, priorities, self._device)
        if values.is_complex():
            raise TypeError(f"{label} must be real numbers, got {values.dtype}")
        if values.shape != slots.shape and values.ndim:
            raise ValueError(f"{label} must have the index's shape {list(slots.shape)}, got {list(values.shape)}")
        if self._is_checked_on_host(priorities, values):
            check_priorities(op_name, values.detach().double())
            values = self._upload_tensor(label, priorities, values.detach().float())
        if values.ndim != 1:
            values = values.expand(slots.shape).reshape(-1)

        def check_on_host() -> None:
            check_slots(op_name, slots, len(self))
            check_priorities(op_name, values.detach().double())

        if not slots.numel():
            return
        flat_slots = slots if slots.ndim == 1 else slots.reshape(-1)
        if self._uses_kernels:
            self._launch_checked(check_on_host, _priority_kernels.launch_update_priorities, storage, flat_slots, values)
        else:
            reference.update_priorities(storage, flat_slots, values)

    @_run_exclusively
    def state_dict(self) -> dict[str, Any]:
        """Copy the contents to the CPU.

        Returns:
            A dict of `capacity`, `cursor`, and `fields` with a tensor of shape `(len(self), *shape)` for each name. A
            prioritized buffer adds `priorities`, `largest_priority`, `alpha`, `beta` and `eps`.
        """
        return serialization.export_state(self._storage)

    @_run_exclusively
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the contents and settings, in place.

        Args:
            state: the `state_dict` of a buffer with the same capacity, fields and `prioritized`, on any device.

        Raises:
            TypeError, ValueError: if `state` does not match this buffer, which is then unchanged.
        """
        size = serialization.check_state("ReplayBuffer.load_state_dict", self._storage.layout, state)
        run_to_completion(self._restore_state, state, size)

    def _restore_state(self, state: Mapping[str, Any], size: int) -> None:
        serialization.restore_state(self._storage, state, size)
        self._size_lower_bound = size
        if self.prioritized:
            self.update_priorities(slice(size), state["priorities"])

    def __reduce__(self) -> tuple[Any, ...]:
        # The storage layout is private to one version of the kernels, so it is rebuilt, not pickled.
        create_buffer = partial(type(self), self.capacity, self.fields, self._device, prioritized=self.prioritized)
        state = self.state_dict()
        # For a process that is being spawned, PyTorch pickles a tensor as a shared-memory descriptor that the tensor
        # owns. These temporary tensors would close theirs before the process starts, so they are sent by value.
        return create_buffer, (), state if get_spawning_popen() is None else serialization.encode_state(state)

    def __setstate__(self, state: Mapping[str, Any] | bytes) -> None:
        self.load_state_dict(serialization.decode_state(state) if isinstance(state, bytes) else state)

    def __repr__(self) -> str:
        options = ", prioritized=True" * self.prioritized
        return f"ReplayBuffer({self.capacity}, {self.fields}, device='{self._device}'{options})"

    def _require_priorities(self, member_name: str, error_type: type[Exception]) -> None:
        if not self._storage.layout.levels:
            raise error_type(f"ReplayBuffer.{member_name} needs a buffer created with prioritized=True")

    @_run_exclusively
    def _sample_tensors(self, n: int, generator: torch.Generator | None, returns_weights: bool) -> list[Tensor]:
        if type(n) is not int or n < 0:
            n = inputs.parse_integer("ReplayBuffer.sample: n", n, 0)
        if generator is not None and not (
            isinstance(generator, torch.Generator) and generator.device.type == self._device.type
        ):
            raise TypeError(f"ReplayBuffer.sample: generator must be a torch.Generator on {self._device}")
        if not self._uses_kernels or not (self._size_lower_bound or is_capturing(self._device)):
            self._check_distribution()
        if self._uses_kernels:
            return self._launch_checked(
                self._check_distribution, _read_kernels.launch_sample, self._storage, n, generator, returns_weights
            )
        return reference.sample(self._storage, n, generator, returns_weights)

    def _check_distribution(self) -> None:
        if not len(self):
            raise IndexError("ReplayBuffer.sample: the buffer is empty")
        if self.prioritized:
            inputs.parse_setting("ReplayBuffer.sample", "beta", self.beta)
            if not self._storage.tree[self._storage.layout.levels[-1].sums_offset] > 0:
                raise IndexError("ReplayBuffer.sample: nothing to sample, as eps and every priority are 0")

    def _parse_index(self, op_name: str, index: Any, capacity: int | None = None) -> Tensor:
        """Return `index` as a tensor on the device. `__setitem__`, which may fill empty slots, passes `capacity`."""
        if (
            type(index) is Tensor
            and index.dtype in INDEX_DTYPES
            and index.device == self._device
            and self._uses_kernels
        ):
            return index.resolve_neg()
        label = f"{op_name}: the index"
        if isinstance(index, slice):
            return self._expand_slice(index, capacity)
        if isinstance(index, (str, tuple)):
            raise TypeError(f"{label} must be slot numbers or a slice, got {index!r}; use buffer[slots][name]")
        slots = inputs.convert_to_tensor(label, index, self._device)
        slots = slots if slots.numel() else slots.long()
        if slots.dtype not in INDEX_DTYPES:
            raise TypeError(f"{label} must be int32 or int64, got {slots.dtype}")
        if not self._is_checked_on_host(index, slots):
            return slots
        # An exception here avoids a device-side assert, which would invalidate the CUDA context.
        known_size = self._size_lower_bound
        if not is_capturing(self._device) and ((slots >= known_size) | (slots < -known_size)).any():
            check_slots(op_name, slots, len(self), capacity)
        return self._upload_tensor(label, index, slots)

    def _expand_slice(self, index: slice, capacity: int | None) -> Tensor:
        """Return the slots of `range(len(self))[index]`. With `capacity`, `index.stop` may exceed `len(self)`."""
        is_known_in_bounds = (
            index.stop is not None and 0 <= index.stop <= self._size_lower_bound and (index.start or 0) >= 0
        )
        size = self._size_lower_bound if is_known_in_bounds and (index.step or 1) > 0 else len(self)
        slots = range(size)[index]
        if capacity and index.stop is not None and index.stop > size and slots.step > 0:
            start = index.start if (index.start or 0) > size else slots.start
            slots = range(start, min(index.stop, capacity), slots.step)
            check_slots("ReplayBuffer.__setitem__", torch.tensor(slots, device="cpu"), size, capacity)
        return torch.arange(slots.start, slots.start + len(slots) * slots.step, slots.step, device=self._device)

    def _is_checked_on_host(self, argument: Any, x: Tensor) -> bool:
        """Return whether the host checks `x`, converted from `argument`. Kernels check tensors on their own device."""
        return not (self._uses_kernels and x.device == self._device and (isinstance(argument, Tensor) or not x.is_cpu))

    def _upload_tensor(self, label: str, argument: Any, x: Tensor) -> Tensor:
        if is_capturing(self._device):
            return inputs.create_graph_constant(label, argument, x, self._device)
        # A copy from pinned memory is asynchronous, so it could read the caller's later modifications.
        return (x.clone() if x.is_pinned() else x).to(self._device, non_blocking=True)

    def _launch_checked[R](self, check_on_host: Callable[[], None], launch: Callable[..., R], *args: Any) -> R:
        """Call `launch(error_address, *args)`.

        Outside `checked()`, `error_address` is null and the kernels assert. Inside, they set an error record, and
        `check_on_host` then raises the exception.
        """
        if not is_checked_mode():
            return launch(0, *args)
        return launch_with_error_record(
            lambda error_address: launch(error_address, *args), lambda _: check_on_host(), self._device
        )
