"""The bytecode analysis gives the same results on every supported Python version."""

import math
import sys
import textwrap

import pytest
import torch

from minigrad.fusion.purity import PurityGuard

PURE = [
    "return torch.exp(x * SCALE) + math.pi - 1",
    "a, b = x, x + 1; a, b = b, a; del x; return a * b",
    "return sum(x * k for k in range(3)) + sum([x * k for k in range(3)])",
    "y = x + 1; return (lambda: y * SCALE)()",
    "terms = [x, x]; terms[0] = x[1:]; return terms[0] if x is not None else -1",
    "assert x.ndim == 1; return x",
]
IMPURE = [
    "global SCALE; SCALE = 3; return x",
    "global SCALE; del SCALE; return x",
    "nonlocal count; count += 1; return x",
    "nonlocal count; del count; return x",
    "torch.exp = x; return x",
    "del torch.exp; return x",
    "import math; return x",
    "return x * TABLE[0]",
    "return sum(x * TABLE[k] for k in range(1))",
    "return x * torch.rand(1)",
    "return x.__class__",
    "print(x); return x",
    "class Local: pass",
    "with x: return x",
    "try: return x.exp()\nexcept: return x",
    "match x:\n    case float(): return x",
]


def compile_function(body):
    scope = {"torch": torch, "math": math, "SCALE": 2.0, "TABLE": [1.0]}
    exec(f"def outer():\n  count = 0\n  def fn(x):\n{textwrap.indent(body, '    ')}\n  return fn", scope)
    return scope["outer"]()


@pytest.mark.parametrize("body", PURE + IMPURE)
def test_only_pure_functions_are_proven(body):
    assert PurityGuard(compile_function(body), []).is_pure == (body in PURE)


@pytest.mark.parametrize("name", ["SCALE", "sum"])
def test_rebinding_a_global_invalidates_the_guard(name):
    fn = compile_function("return sum(x * SCALE for _ in range(2))")
    guard = PurityGuard(fn, [])
    assert guard.is_pure and guard.is_valid([])
    fn.__globals__[name] = 3.0
    assert not guard.is_valid([])


@pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports need Python 3.15")
def test_an_unresolved_lazy_import_is_not_proven():
    exec("lazy from random import random\ndef fn(x): return x * random()", scope := {})
    assert not PurityGuard(scope["fn"], []).is_pure
