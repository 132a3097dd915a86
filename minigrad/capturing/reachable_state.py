"""The Python state that a function can read: its variables, and from them every attribute that its code names."""

import builtins
import functools
import gc
import random
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from minigrad.capturing import optimizers, private
from minigrad.capturing.bytecode import is_installed, is_ours, reads
from minigrad.capturing.pytree import is_value

LARGEST_CONTAINER = 4096
LIBRARY_DEPTH = 2  # a model's `config` is followed, but not all that a logger can reach
ABSENT: Any = object()

CONTAINERS = (list, dict, set, deque)
_FROZEN_DICT: Any = getattr(builtins, "frozendict", ())  # new in Python 3.15
_SOURCES = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_OF_MODULES = (*private.MODULE_MEMBERS, *private.MODULE_HOOKS)
_OF_OPTIMIZERS = ("state", "param_groups", "defaults", "step")
_SHALLOW = (nn.Module, Optimizer, object)  # their own methods read nothing that is not guarded anyway


class Wrapper:
    """An object that only stands for its `__wrapped__`."""

    __wrapped__: Any


class Place(NamedTuple):
    """A key of a dict, or without a key all that a container or a cell holds."""

    holder: Any
    key: Any
    name: str
    is_input: bool  # if the function itself changes it, the next call would do something else
    held: list[Any]

    def now(self) -> list[Any]:
        return contents(self.holder) if self.key is ABSENT else [dict.get(self.holder, self.key)]


def contents(holder: Any) -> list[Any]:
    return gc.get_referents(holder)


class Reach:
    """A snapshot, which keeps alive all that it saw."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.places: dict[tuple[int, Any], Place] = {}
        self.tensors: list[Tensor] = []
        self.arrays: list[np.ndarray] = []
        self.sources: list[tuple[str, Any]] = []
        self.iterators: list[str] = []
        self.met: dict[int, Any] = {}
        self.user_names: set[str] = set()
        self._names = {"forward", "__call__", "__getitem__", "__getattr__", "__iter__", "__len__", "__enter__"}
        self._objects: list[tuple[Any, str, int, set[str]]] = []
        self._groups: list[dict[str, Any]] = []
        self._waiting = deque((root, type(root).__name__, 0) for root in roots)
        while self._waiting:
            while self._waiting:
                self._visit(*self._waiting.popleft())
            for found in self._objects:
                self._attributes(*found)
        if self.user_names & {"param_groups", "get_last_lr"}:  # the function may use the rate as a number
            for group in self._groups:
                self._slot(group, "lr", "the learning rate", 0)

    def stored(self) -> list[Tensor]:
        """The tensors in all variables and attributes around here, even those that no code reads."""
        near: list[Any] = []
        for x in self.met.values():
            if type(x) is types.FunctionType:
                near += *gc.get_referents(*x.__closure__ or ()), *map(x.__globals__.get, x.__code__.co_names)
            elif not isinstance(x, CONTAINERS) and type(state := getattr(x, "__dict__", None)) is dict:
                near += state.values()
        near += gc.get_referents(*(x for x in near if type(x) in (tuple, list, dict) and len(x) < LARGEST_CONTAINER))
        return [*self.tensors, *(x for x in near if type(x) is Tensor)]

    def _add(self, holder: Any, key: Any, name: str, is_input: bool) -> None:
        place = Place(holder, key, name, is_input, [])
        place.held.extend(place.now())
        self.places.setdefault((id(holder), key), place)

    def _slot(self, holder: dict[Any, Any], key: Any, name: str, depth: int) -> None:
        self._add(holder, key, name, True)
        self._waiting.append((dict.get(holder, key), name, depth))

    def _whole(self, holder: Any, name: str, depth: int, is_input: bool = False) -> None:
        self._add(holder, ABSENT, name, is_input)
        items = holder.values() if isinstance(holder, dict) else contents(holder)
        self._waiting.extend((item, name, depth) for item in items)

    def _visit(self, x: Any, name: str, depth: int) -> None:
        if id(x) in self.met or is_value(x):
            return
        self.met[id(x)] = x
        kind = type(x)
        if isinstance(x, Tensor):
            self.tensors.append(x)
        elif isinstance(x, np.ndarray):
            self.arrays.append(x)
        elif isinstance(x, _SOURCES):
            self.sources.append((name, x))
        elif issubclass(kind, Wrapper) and not isinstance(x, nn.Module):
            self._waiting.append((x.__wrapped__, name, depth))
        elif isinstance(x, (tuple, frozenset)):
            self._waiting.extend((item, name, depth) for item in x if len(x) <= LARGEST_CONTAINER)
        elif isinstance(x, _FROZEN_DICT):
            self._waiting.append((tuple(x.values()), name, depth))
        elif kind is types.FunctionType:
            self._function(x, depth)
        elif kind is types.MethodType:
            self._waiting += (x.__func__, name, depth), (x.__self__, type(x.__self__).__name__, depth)
        elif kind is types.BuiltinMethodType:
            self._waiting.append((x.__self__, name, depth))
        elif kind is functools.partial:
            self._waiting.extend((item, name, depth) for item in (x.func, x.args, x.keywords))
        elif kind in (property, staticmethod, classmethod):
            self._waiting.append((x.fget if kind is property else x.__func__, name, depth))
        elif kind is types.ModuleType:
            if not is_installed(getattr(x, "__file__", None)) and not x.__name__.startswith("minigrad"):
                self._objects.append((x, x.__name__, depth, set()))
        elif isinstance(x, CONTAINERS):
            if len(x) <= LARGEST_CONTAINER:
                self._whole(x, name, depth)
        elif isinstance(x, Iterator) and not is_ours(kind):
            self.iterators.append(name)
        else:
            self._object(x, name, depth)

    def _function(self, fn: types.FunctionType, depth: int) -> None:
        cells = dict(zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True))
        found = reads(fn.__code__)
        if is_ours(fn) or is_installed(fn.__code__.co_filename):
            if not is_ours(fn):
                self._names |= found.attributes
            inner = [(x, name, depth) for name, cell in cells.items() for x in contents(cell)]
            self._waiting.extend(item for item in inner if callable(item[0]))  # what a decorator wraps
            return
        self._names |= found.attributes
        self.user_names |= found.attributes | found.globals
        for name in found.globals & fn.__globals__.keys():
            self._slot(fn.__globals__, name, name, 0)
        for name in found.cells & cells.keys():
            self._whole(cells[name], name, 0, is_input=True)
        self._waiting.extend((x, fn.__name__, 0) for x in (fn.__defaults__, fn.__kwdefaults__))

    def _object(self, x: Any, name: str, depth: int) -> None:
        kind = x if isinstance(x, type) else type(x)
        if isinstance(x, Optimizer):
            self._optimizer(x)
        elif isinstance(x, nn.Module):
            name, depth = kind.__name__, 0
            self._module(x, name)
        if is_ours(kind):
            return self._our_object(x, name, depth)
        depth = depth + 1 if _is_library(kind) else 0
        if depth <= LIBRARY_DEPTH and not (depth and x is kind):
            self._objects.append((x, name, depth, set()))

    def _module(self, module: nn.Module, name: str) -> None:
        state = vars(module)
        runs = type(module).forward is not nn.Module.forward
        for part in private.MODULE_MEMBERS + private.MODULE_HOOKS * runs:
            if isinstance(state[part], dict) and (runs or state[part]):
                self.met[id(state[part])] = state[part]
                self._whole(state[part], f"{name}.{part}", 0)
        if runs:
            self._slot(state, "training", f"{name}.training", 0)

    def _optimizer(self, optimizer: Optimizer) -> None:
        name, state = type(optimizer).__name__, vars(optimizer)
        for key in ("state", "param_groups", *private.OPTIMIZER_HOOKS):
            self._add(state, key, f"{name}.{key}", True)
        for part in (optimizer.state, *optimizer.state.values(), *(state[key] for key in private.OPTIMIZER_HOOKS)):
            self.met[id(part)] = part
            self._whole(part, f"the state of {name}", 0, is_input=True)
        self.met[id(optimizer.param_groups)] = optimizer.param_groups
        self._add(optimizer.param_groups, ABSENT, f"{name}.param_groups", True)
        for group in optimizer.param_groups:
            self.met[id(group)] = group
            followed = optimizers.follows_rate(optimizer, group)
            self._groups += [group] * followed
            for key in group.keys() - {"lr"} if followed else group:
                self._slot(group, key, f"{key} of {name}", 0)

    def _our_object(self, x: Any, name: str, depth: int) -> None:
        """Our own classes keep on the device whatever a graph must follow; their private numbers are only hints."""
        state = getattr(x, "__dict__", None)
        if type(state) is dict:
            for key, value in state.items():
                if isinstance(value, (Tensor, tuple)) or (is_value(value) and key[0] != "_" and key != "training"):
                    self._slot(state, key, f"{name}.{key}", depth)

    def _attributes(self, x: Any, name: str, depth: int, done: set[str]) -> None:
        if len(done) == len(self._names):
            return
        names = self._names - done
        done |= names
        state = getattr(x, "__dict__", None)
        if type(state) is dict:
            internal = _OF_MODULES if isinstance(x, nn.Module) else _OF_OPTIMIZERS if isinstance(x, Optimizer) else ()
            for key in (names & state.keys()).difference(internal):
                self._slot(state, key, f"{name}.{key}", depth)
        for kind in (x if isinstance(x, type) else type(x)).__mro__:
            if kind in _SHALLOW or (isinstance(x, Optimizer) and optimizers.is_pytorchs(kind)):
                continue
            for key in names & vars(kind).keys():
                member = vars(kind)[key]
                if type(member) is types.MemberDescriptorType:
                    if key != "__dict__" and not isinstance(x, type) and not depth:
                        self._whole(x, name, depth, is_input=True)
                elif depth:
                    self._waiting.append((member, f"{name}.{key}", depth))
                else:
                    self._slot(contents(vars(kind))[0], key, f"{kind.__name__}.{key}", depth)
                    if type(state) is dict:  # which may come to hide the class's value
                        self._slot(state, key, f"{name}.{key}", depth)


@functools.lru_cache(maxsize=1024)
def _is_library(kind: type) -> bool:
    home = sys.modules.get(kind.__module__)
    return kind.__module__ != "__main__" and home is not None and is_installed(getattr(home, "__file__", None))
