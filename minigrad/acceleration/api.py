"""`accelerate`, and the handle that enables the overrides and counts calls."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Self

from minigrad.acceleration import overrides
from minigrad.core import router
from minigrad.kernels.runtime.locks import create_lock


class Acceleration:
    """The result of `accelerate()`: a context manager and decorator that counts all threads' calls while enabled."""

    def __init__(self) -> None:
        self._call_counts: overrides.CallCounts = Counter()
        self._lock = create_lock()
        self._open_block_count = 0
        self._is_enabled = True
        overrides.acquire_overrides(self._call_counts)

    def __enter__(self) -> Self:
        with self._lock:
            if not self._is_enabled:
                overrides.acquire_overrides(self._call_counts)
            self._is_enabled = True
            self._open_block_count += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_blocks(1)

    def close(self) -> None:
        """Undo a bare `accelerate()` call. If a `with` block on this handle is open, that happens when it exits."""
        self._exit_blocks(0)

    def _exit_blocks(self, block_count: int) -> None:
        with self._lock:
            self._open_block_count -= block_count
            if not self._open_block_count:
                overrides.release_overrides(self._call_counts)
                self._is_enabled = False

    def __call__[**P, R](self, function: Callable[P, R]) -> Callable[P, R]:
        """Return `function` with acceleration enabled during each call, and close this handle in between."""
        self.close()

        @functools.wraps(function)
        def call_accelerated(*args: P.args, **kwargs: P.kwargs) -> R:
            with self:
                return function(*args, **kwargs)

        return call_accelerated

    @property
    def taken(self) -> dict[str, int]:
        """The number of calls that ran minigrad's kernels, by ATen op name."""
        counts = overrides.copy_call_counts(self._call_counts)
        return {op_name: count for (op_name, reason), count in counts.items() if reason is None}

    @property
    def left(self) -> dict[tuple[str, str], int]:
        """The number of calls that fell back to PyTorch's kernels, by ATen op name and reason."""
        counts = overrides.copy_call_counts(self._call_counts)
        return {(op_name, reason): count for (op_name, reason), count in counts.items() if reason}

    def report(self) -> str:
        """Return `taken` and `left` as a table."""
        if not router.HAS_TRITON:
            return "Triton is not installed, so every op runs on PyTorch's kernels."
        rows = [(op_name, count, "minigrad") for op_name, count in sorted(self.taken.items())]
        rows += [(op_name, count, f"PyTorch: {reason}") for (op_name, reason), count in sorted(self.left.items())]
        if not rows:
            return f"No indexing op has run on a {overrides.DISPATCH_KEY or 'CUDA'} tensor."
        return "\n".join(f"{op_name:<24} {count:>9,}  {implementation}" for op_name, count, implementation in rows)


def accelerate() -> Acceleration:
    """Run PyTorch's indexing ops on minigrad's kernels, forward and backward, in every thread of the process.

    Like `torch.set_grad_enabled`, it takes effect immediately, and works as a statement, a context manager or a
    decorator. Uses may nest and overlap; PyTorch's kernels are restored when the last one ends. Calls that the kernels
    do not support, invalid ones included, fall back to PyTorch.

    Returns:
        A handle with `close()`, the call counts `taken` and `left`, and `report()`.
    """
    return Acceleration()
