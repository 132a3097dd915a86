"""Locks that are safe across `fork`. This module imports only the standard library."""

import os
import threading
from _thread import RLock
from weakref import WeakKeyDictionary

# Seconds that `fork` waits for one lock while it holds others, whose release the lock's owner may be waiting for.
_BACKOFF_TIMEOUT = 0.05

_blocks_fork: WeakKeyDictionary[RLock, bool] = WeakKeyDictionary()
_registry_lock = RLock()


class _ForkState(threading.local):
    def __init__(self) -> None:
        self.acquired: list[RLock] = []


_fork_state = _ForkState()


def create_lock(*, blocks_fork: bool = True) -> RLock:
    """Return a reentrant lock that no other thread holds in a forked child.

    Args:
        blocks_fork: `fork` waits for the lock, so the child inherits no partial update of the state that it protects.
            Pass False for a lock that is held while user code runs, since that code may wait for the forking thread.
    """
    lock = RLock()
    with _registry_lock:
        _blocks_fork[lock] = blocks_fork
    return lock


def _acquire_lock(lock: RLock, timeout: float) -> bool:
    if is_acquired := lock.acquire(timeout=timeout):
        _fork_state.acquired.append(lock)
    return is_acquired


def _acquire_all_locks() -> None:
    """Acquire the locks in any nesting order: after a timeout, release them all and start with the contended one."""
    contended: RLock | None = _registry_lock
    while contended is not None:
        _release_all_locks()
        _acquire_lock(contended, -1)
        if _acquire_lock(_registry_lock, _BACKOFF_TIMEOUT):
            locks = [lock for lock, blocks_fork in list(_blocks_fork.items()) if blocks_fork]
            contended = next((lock for lock in locks if not _acquire_lock(lock, _BACKOFF_TIMEOUT)), None)
        else:
            contended = _registry_lock


def _release_all_locks() -> None:
    while _fork_state.acquired:
        _fork_state.acquired.pop().release()


def _reset_locks_in_child() -> None:
    """Reinitialize the locks whose owners do not exist in the child. The forking thread keeps those that it held."""
    for lock in (_registry_lock, *_blocks_fork):
        if not _acquire_lock(lock, 0):
            lock._at_fork_reinit()  # type: ignore[attr-defined]
    _release_all_locks()


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(
        before=_acquire_all_locks, after_in_parent=_release_all_locks, after_in_child=_reset_locks_in_child
    )
