"""The cache of the Values and Programs that tracing builds.

A function that is not proven pure is traced on every call. Each op's result is cached under the op and its operands, so
a repeated trace only performs lookups. Callers write `build_cache.get(key) or build_and_cache(key, ...)`, which saves a
function call on a hit.
"""

from collections.abc import Callable
from typing import Any

from minigrad.core.private import disable_torch_function

MAX_CACHE_ENTRIES = 2**15

build_cache: dict[Any, Any] = {}


def build_and_cache(key: Any, build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Return `build(*args, **kwargs)`, and store it under `key`. A full cache is cleared first."""
    if len(build_cache) >= MAX_CACHE_ENTRIES:
        build_cache.clear()
    with disable_torch_function():
        build_cache[key] = result = build(*args, **kwargs)
    return result
