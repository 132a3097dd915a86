"""`capture` finds the same names and values on every supported Python."""

import builtins
import sys
from collections import OrderedDict, deque
from types import SimpleNamespace

import pytest
import torch

import minigrad as mg
from minigrad.capturing.bytecode import reads


def compile_function(body):
    """In `body`, `o` is a parameter, `c` a closure variable, and `g` a global."""
    namespace = {}
    exec(f"def outer(c):\n def inner(o):\n  {body}\n return inner", namespace)
    return namespace["outer"](None)


@pytest.mark.parametrize(
    ("body", "attributes", "global_names", "cells"),
    [
        ("return g + c + o.a", "a", "g", "c"),
        ("return o.method(1)", "method", "", ""),
        ("return super().a", "a", "super", ""),
        ("return getattr(o, 'a')", "a", "getattr", ""),
        ("return getattr(o, name := 'a')", "a", "getattr", ""),
        ("return f'{g.a}'", "a", "g", ""),
        ("with g: pass", "", "g", ""),
        ("return [g * i for i in c]", "", "g", "c"),
        ("return sum(g * i for i in c)", "", "g sum", "c"),
        ("return lambda: g.a + c", "a", "g", "c"),
        ("global g; g += 1", "", "", ""),
        ("nonlocal c; c += 1", "", "", ""),
        ("o.n += 1", "", "", ""),
        ("o.n += 1 if g else 2", "", "g", ""),
        ("o.n += 1; return o.n", "n", "", ""),
        ("o.n = o.n + 1", "n", "", ""),
        ("o.d['k'] += 1", "d", "", ""),
        ("o.d['k'] = 1", "d", "", ""),
        ("return o.d['k']", "d k", "", ""),
        ("g[0] += 1", "", "g", ""),
        ("return g[o]", "", "g", ""),
        ("return g[0:1]", "", "g", ""),
        ("return g[0]", "g[]", "g", ""),
        ("return g[-1]", "g[]", "g", ""),
        ("return g[1000]", "g[]", "g", ""),
        ("return c[0]", "c[]", "", "c"),
        ("return o.a[0]", "a a[]", "", ""),
        ("x = o.a; return x[0]", "a x[]", "", ""),
        ("x = g\n  return x * o[0]", "o[]", "g", ""),
    ],
)
def test_names_that_a_function_reads(body, attributes, global_names, cells):
    expected = tuple(set(names.split()) for names in (attributes, global_names, cells))
    assert reads(compile_function(body).__code__) == expected


def test_names_that_a_class_body_reads():
    found = reads(compile_function("class K: a = g; b = c").__code__)
    assert "g" in found.globals and "c" in found.cells


def test_names_with_extended_arguments():
    names = [f"a{i}" for i in range(300)]
    body = "; ".join(f"o.{name}" for name in names) + "; o.n += 1; return o.last[1000]"
    assert reads(compile_function(body).__code__).attributes == {*names, "last", "last[]"}


class Plain:
    pass


class Slotted:
    __slots__ = ("scale",)


def assert_replays_follow(fn, set_scale, dev):
    captured = mg.capture(fn)
    for scale in (2.0, 3.0):
        set_scale(scale)
        assert [captured(torch.ones(1, device=dev)).item() for _ in range(3)] == [scale] * 3
    assert captured.capture_info().replays == 4


@pytest.mark.parametrize("holder_type", [Plain, Slotted, SimpleNamespace, lambda: type("Options", (), {})])
def test_an_attribute_is_guarded_in_each_object_layout(dev, holder_type):
    holder = holder_type()
    assert_replays_follow(lambda x: x * holder.scale, lambda scale: setattr(holder, "scale", scale), dev)


@pytest.mark.parametrize(
    "create_container", [lambda: [0], lambda: deque([0]), dict, OrderedDict, lambda: vars(Plain())]
)
def test_an_item_is_guarded_in_each_container(dev, create_container):
    container = create_container()
    key = "scale" if isinstance(container, dict) else 0
    assert_replays_follow(lambda x: x * container[key], lambda scale: container.__setitem__(key, scale), dev)


def test_a_list_that_changes_through_a_local_variable_is_refused(dev):
    state = SimpleNamespace(counts=[0])
    fn = compile_function("counts = g.counts; result = counts[0] * o; counts[0] += 1; return result")
    fn.__globals__["g"] = state
    captured = mg.capture(fn)
    captured(torch.ones(1, device=dev))
    with pytest.raises(mg.CaptureError, match="changes a Python value"):
        captured(torch.ones(1, device=dev))
    assert state.counts == [1]


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs frozendict")
def test_the_values_of_a_frozendict_are_guarded(dev):
    holder = Plain()
    table = builtins.frozendict(options=holder)
    assert_replays_follow(lambda x: x * table["options"].scale, lambda scale: setattr(holder, "scale", scale), dev)


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
def test_a_lazily_imported_module_is_guarded(dev, tmp_path, monkeypatch):
    (tmp_path / "lazy_options.py").write_text("scale = 2.0")
    monkeypatch.syspath_prepend(tmp_path)
    namespace = {"__name__": "lazy_program"}
    source = "lazy import lazy_options, unused\nfn = lambda x: x * lazy_options.scale if x.ndim else unused.scale"
    exec(source, namespace)
    options = __import__("lazy_options")
    assert_replays_follow(namespace["fn"], lambda scale: setattr(options, "scale", scale), dev)
