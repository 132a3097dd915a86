"""Deferred imports of kernel modules, which keep Triton out of `import minigrad`."""

import importlib
from typing import Any


class LazyModule:
    """A proxy that imports the module `module_name` when one of its attributes is first read."""

    def __init__(self, module_name: str) -> None:
        self._module_name = module_name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        setattr(self, name, value := getattr(importlib.import_module(self._module_name), name))
        return value
