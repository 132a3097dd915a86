"""The private PyTorch names that the benchmarks rely on."""

from contextlib import AbstractContextManager
from typing import Any


def configure_inductor_for_precompilation() -> AbstractContextManager[Any]:
    """Return a context in which Inductor compiles on one thread and does not cache its autotuning results."""
    from torch._inductor import config  # slow to import

    return config.patch(autotune_local_cache=False, compile_threads=1)
