import sys

import pytest


def _clear_plan_caches():
    """Clear the bounded LRU caches of the kernel packages and the fused ONNX ops: those that are keyed by shapes.

    Unbounded caches are retained. They hold generated kernels, whose identity is part of a variant, and device queries.
    """
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith(("minigrad.kernels.", "minigrad.onnx_frontend.fused.")):
            for value in vars(module).values():
                if hasattr(type(value), "cache_clear") and value.cache_parameters()["maxsize"] is not None:
                    value.cache_clear()


@pytest.fixture
def patch_planner(monkeypatch):
    """`monkeypatch.setattr` for anything that cached plans depend on. Clears the caches before and after the test."""
    _clear_plan_caches()
    yield monkeypatch.setattr
    _clear_plan_caches()
