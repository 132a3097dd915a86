"""Nested arguments and results, as a list of tensors and a hashable outline of everything else."""

import copy
import dataclasses
import enum
from collections import UserDict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minigrad.capturing import private

RESULTS = (Tensor, torch.nn.Parameter)  # as an argument, a Parameter is an object: gradients go to it, not to a copy

_EXACT_VALUE, _OTHER_VALUE, _MAPPING, _RECORD = range(4)
_EXACT = {bool, int, str, bytes, type(None), type(...), range, torch.dtype, torch.device, torch.Size}
_ONLY_TENSORS = frozenset([Tensor])
_VALUES = (*_EXACT, float, complex, enum.Enum, np.number, np.bool_, torch.memory_format, torch.layout)


def is_value(x: Any) -> bool:
    """Whether `x` is immutable, and as good as any other object with its `fingerprint`."""
    return isinstance(x, _VALUES) or (type(x) is tuple and all(map(is_value, x)))


def fingerprint(x: Any) -> Any:
    """Tells 1 from 1.0 and 0.0 from -0.0, and equates NaNs."""
    if type(x) is tuple:
        return tuple(map(fingerprint, x))
    return type(x), repr(x) if isinstance(x, (float, complex, np.inexact)) else x


class Same:
    """An object that only equals itself."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return type(other) is Same and other.value is self.value


class Beside:
    """What rebuilding needs and comparing ignores."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        return type(other) is Beside


def flatten(x: Any, tensors: list[Tensor], leaf: tuple[type, ...] = (Tensor,)) -> Any:
    """Append the tensors of `x` whose type is in `leaf`, and return its outline, in which they are None."""
    kind = type(x)
    if kind in leaf:
        tensors.append(x)
        return None
    if kind is tuple or kind is list:
        return kind, None, *[flatten(item, tensors, leaf) for item in x]
    if kind is dict:
        return kind, tuple(x), *[flatten(item, tensors, leaf) for item in x.values()]
    if kind in _EXACT:
        return _EXACT_VALUE, (kind, x)
    if isinstance(x, _VALUES):
        return _OTHER_VALUE, (fingerprint(x), Beside(x))
    if kind is slice:
        return kind, None, *[flatten(item, tensors, leaf) for item in (x.start, x.stop, x.step)]
    if node := private.tree_nodes.get(kind):
        items, context = node.flatten_fn(x)
        return kind, (repr(context), Beside(context)), *[flatten(item, tensors, leaf) for item in items]
    if isinstance(x, tuple) and hasattr(x, "_fields"):
        return kind, None, *[flatten(item, tensors, leaf) for item in x]
    if isinstance(x, (UserDict, dict)):
        return _MAPPING, (kind, tuple(x), Beside(x)), *[flatten(item, tensors, leaf) for item in x.values()]
    if dataclasses.is_dataclass(kind) and not callable(x):
        names = tuple(field.name for field in dataclasses.fields(kind))
        return _RECORD, (kind, names, Beside(x)), *[flatten(getattr(x, name), tensors, leaf) for name in names]
    return x if kind is Same else Same(x)


def flatten_call(args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
    """`flatten((args, kwargs), tensors)`, with a short cut for the usual call."""
    if not kwargs and _ONLY_TENSORS.issuperset(map(type, args)):
        tensors += args
        return tuple, None, (tuple, None) + (None,) * len(args), (dict, ())
    return flatten((args, kwargs), tensors)


def rebuild(outline: Any, tensors: Iterator[Any]) -> Any:
    if outline is None:
        return next(tensors)
    if type(outline) is Same:
        return outline.value
    kind, detail, *inner = outline
    items = [rebuild(item, tensors) for item in inner]
    if kind is tuple or kind is list:
        return kind(items)
    if kind is dict:
        return dict(zip(detail, items, strict=True))
    if kind is _EXACT_VALUE:
        return detail[1]
    if kind is _OTHER_VALUE:
        return detail[1].value
    if kind is _MAPPING or kind is _RECORD:
        made = copy.copy(detail[2].value)
        for name, item in zip(detail[1], items, strict=True):
            made.__setitem__(name, item) if kind is _MAPPING else object.__setattr__(made, name, item)
        return made
    return kind(*items) if detail is None else private.tree_nodes[kind].unflatten_fn(items, detail[1].value)


def objects(outline: Any) -> list[Any]:
    """Those that the outline holds by identity."""
    if outline is None or type(outline) is Same:
        return [] if outline is None else [outline.value]
    return [found for item in outline[2:] for found in objects(item)]
