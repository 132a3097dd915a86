"""The host side of index errors.

A kernel that reads an index takes `error_ptr`. Normally that is null, and an out-of-bounds index triggers a device-side
assert. In checked mode it is the address of an `ErrorRecord`, which the host reads back to raise IndexError. The device
side is `report_index_error` and `report_failed_check` in `iteration.py`.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from minigrad.kernels.runtime.address import Address, check_index_bounds

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

# Triton's interpreter ignores device-side asserts, so it always runs in checked mode.
_checked_mode = ContextVar("minigrad_checked", default=INTERPRETED)
is_checked_mode = _checked_mode.get


@contextmanager
def checked() -> Iterator[None]:
    """Enable checked mode for the current context. This implements `mg.checked` outside `torch.compile`."""
    token = _checked_mode.set(True)
    try:
        yield
    finally:
        _checked_mode.reset(token)


class ErrorRecord(NamedTuple):
    """The int64 values at a kernel's `error_ptr`, all initially zero.

    Handwritten kernels only set `error_flag`, and the host then finds the offending value in the index tensor.
    Generated kernels compute indices that no tensor holds, so they also describe the first error in the other fields.
    """

    error_flag: int
    check_index: int  # selects the message
    value: int
    bound: int


_RECORD_LENGTH = len(ErrorRecord._fields)

ErrorHandler = Callable[[ErrorRecord], None]  # raises IndexError for a record whose flag is set


class DeferredIndexErrors:
    """The error records of one CUDA graph. The host reads them after each replay, so they add no node to the graph."""

    MAX_RECORD_COUNT = 4096

    def __init__(self, device: torch.device) -> None:
        self._records = torch.zeros(self.MAX_RECORD_COUNT, _RECORD_LENGTH, dtype=torch.int64, device=device)
        self._handlers: list[ErrorHandler] = []
        self.fallback_checks: list[Callable[[], None]] = []  # run if the handler of a flagged record does not raise

    @contextmanager
    def collect_records(self) -> Iterator[None]:
        """Give each checked launch in the `with` block one of these records, and defer reading it."""
        token = _deferred_errors.set(self)
        try:
            yield
        finally:
            _deferred_errors.reset(token)
            self._records = self._records[: len(self._handlers)] if self._handlers else self._records.new_empty(0)

    def add_record(self, handler: ErrorHandler) -> int:
        """Reserve a record for `handler` and return its device address."""
        if len(self._handlers) == self.MAX_RECORD_COUNT:
            raise RuntimeError(f"a CUDA graph can hold at most {self.MAX_RECORD_COUNT} checked ops")
        self._handlers.append(handler)
        return self._records.data_ptr() + torch.int64.itemsize * _RECORD_LENGTH * (len(self._handlers) - 1)

    def clear_records(self) -> None:
        """Zero the records."""
        self._records.data.zero_()

    def raise_first_error(self) -> None:
        """Raise the first error of the last replay, if any. Synchronizes with the device if the graph has records."""
        if self._handlers:
            for handler, fields in zip(self._handlers, self._records.tolist(), strict=True):
                if fields[0]:
                    self.clear_records()
                    handler(ErrorRecord(*fields))
                    for check in self.fallback_checks:
                        check()
                    raise IndexError("an index was out of bounds in a replay, which then overwrote it")


_deferred_errors: ContextVar[DeferredIndexErrors | None] = ContextVar("minigrad_deferred_errors", default=None)


def run_or_defer_check(check: Callable[..., None], *args: object) -> None:
    """Call `check(*args)`, which synchronizes. During graph capture, defer it until a replay reports an error."""
    if deferred := _deferred_errors.get():
        deferred.fallback_checks.append(partial(check, *args))
    else:
        check(*args)


def launch_with_error_record[R](launch: Callable[[int], R], handler: ErrorHandler, device: torch.device) -> R:
    """Return `launch(error_ptr)` for a zeroed record on `device`, and call `handler` if the kernels set its flag."""
    if deferred := _deferred_errors.get():
        return launch(deferred.add_record(handler))
    record = torch.zeros(_RECORD_LENGTH, dtype=torch.int64, device=device)
    result = launch(record.data_ptr())
    if (fields := record.tolist())[0]:
        handler(ErrorRecord(*fields))
    return result


def launch_with_bounds_check[R](launch: Callable[..., R], address: Address, index: Tensor, *pointers: int) -> R:
    """Return `launch(error_ptr, index.data_ptr(), *pointers)`, where `error_ptr` is null outside checked mode.

    Raises:
        IndexError: in checked mode, `index` is out of bounds for `address`.
    """
    if not is_checked_mode():
        return launch(0, index.data_ptr(), *pointers)
    return launch_with_error_record(
        lambda error_ptr: launch(error_ptr, index.data_ptr(), *pointers),
        lambda _: check_index_bounds(address.op_name, index, address.axes, address.bounds),
        index.device,
    )
