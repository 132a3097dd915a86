"""Registers the overrides in PyTorch's dispatcher, and removes them when the last `Acceleration` is closed.

They are backend kernels, so they receive ordinary dense tensors. PyTorch handles autograd, `torch.func`, autocast,
tensor subclasses and version counters at higher dispatch keys.
"""

import warnings
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

import torch

from minigrad.acceleration import private
from minigrad.acceleration.eligibility import FallbackRequired
from minigrad.acceleration.gathers import GATHER_OVERRIDES
from minigrad.acceleration.scatters import SCATTER_OVERRIDES
from minigrad.core import router
from minigrad.core.private import disable_torch_function
from minigrad.kernels.runtime.index_errors import INTERPRETED
from minigrad.kernels.runtime.locks import create_lock

OVERRIDES = GATHER_OVERRIDES | SCATTER_OVERRIDES  # by ATen overload name
DISPATCH_KEY = "CPU" if INTERPRETED else "CUDA" if torch.backends.cuda.is_built() else None

CallCounts = Counter[tuple[str, str | None]]  # by op name and fallback reason, which is None if the override ran

_registration_lock, _counts_lock = create_lock(), create_lock()
_active_counts: list[CallCounts] = []  # one for each enabled `Acceleration`
_library: torch.library.Library | None = None
# PyTorch frees a kernel when it is deregistered, even if another thread is running it. These references prevent that.
_retained_kernels: deque[Any] = deque(maxlen=256 * len(OVERRIDES))


def _wrap_override(overload_name: str, override: Callable[..., Any], original_kernel: Any) -> Callable[..., Any]:
    """Return a dispatcher kernel that counts each call, and runs `original_kernel` if `override` falls back."""
    op_name = overload_name.partition(".")[0]

    def dispatch_call(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        reason = result = None
        with disable_torch_function():
            try:
                result = override(*args, **kwargs)
            except FallbackRequired as fallback:
                reason = fallback.args[0]
        with _counts_lock:
            for call_counts in _active_counts:
                call_counts[op_name, reason] += 1
        return result if reason is None else original_kernel.call_boxed(keyset, *args, **kwargs)

    private.disable_dynamo_tracing(dispatch_call)
    return dispatch_call


def _register_overrides(dispatch_key: str) -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name, override in OVERRIDES.items():
                kernel = _wrap_override(name, override, torch.library.get_kernel(f"aten::{name}", dispatch_key))
                library.impl(name, kernel, dispatch_key, with_keyset=True, allow_override=True)
                _retained_kernels.append(torch.library.get_kernel(f"aten::{name}", dispatch_key))
    except BaseException:
        private.destroy_library(library)
        raise
    return library


def acquire_overrides(call_counts: CallCounts) -> None:
    """Keep the overrides registered, and count calls in `call_counts`, until `release_overrides(call_counts)`."""
    global _library
    with _registration_lock:
        if _library is None and DISPATCH_KEY and router.HAS_TRITON:
            _library = _register_overrides(DISPATCH_KEY)
        with _counts_lock:
            _active_counts.append(call_counts)


def release_overrides(call_counts: CallCounts) -> None:
    global _library
    with _registration_lock:
        with _counts_lock:
            _active_counts[:] = [other for other in _active_counts if other is not call_counts]
        if _library is not None and not _active_counts:
            private.destroy_library(_library)
            _library = None


def is_enabled() -> bool:
    return bool(_active_counts)


def copy_call_counts(call_counts: CallCounts) -> CallCounts:
    with _counts_lock:
        return call_counts.copy()
