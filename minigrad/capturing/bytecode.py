"""Which names a function reads."""

import dis
import site
import sysconfig
from collections import Counter
from functools import lru_cache
from types import CodeType, FunctionType
from typing import NamedTuple

_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), "<frozen")
# By the last word of a LOAD or STORE opcode. A class body uses LOAD_NAME and LOAD_FROM_DICT_OR_{GLOBALS,DEREF}.
_KINDS = {"ATTR": "attribute", "GLOBAL": "global", "GLOBALS": "global", "NAME": "global", "DEREF": "cell"}
_IGNORED_OPCODES = ("SWAP", "EXTENDED_ARG", "NOP", "NOT_TAKEN")


class Reads(NamedTuple):
    attributes: frozenset[str]
    globals: frozenset[str]
    cells: frozenset[str]


def is_installed(path: str | None) -> bool:
    return path is None or path.startswith(_INSTALLED)


def is_ours(x: FunctionType | type) -> bool:
    return (x.__module__ or "").partition(".")[0] == "minigrad"


def _is_subscript(step: dis.Instruction) -> bool:
    """Python 3.14 replaced BINARY_SUBSCR with an argument of BINARY_OP."""
    return step.opname == "BINARY_SUBSCR" or (step.opname, step.argrepr) == ("BINARY_OP", "[]")


@lru_cache(maxsize=4096)
def reads(code: CodeType) -> Reads:
    """A name that is only ever updated, as in `calls += 1`, is left out: its value cannot reach a result.

    Strings count as attributes, for the sake of `getattr` and of dicts. `name[0]` counts as the attribute "name[]".
    """
    loads: Counter[tuple[str, str]] = Counter()
    inner = []
    steps = [step for step in dis.get_instructions(code) if step.opname not in _IGNORED_OPCODES]
    for before, step, after in zip([steps[0], *steps], steps, [*steps[1:], steps[0]], strict=False):
        verb, noun = step.opname.partition("_")[0], step.opname.rpartition("_")[2]
        if isinstance(step.argval, CodeType):
            inner.append(reads(step.argval))
        elif step.opname == "LOAD_CONST" and type(step.argval) is str:
            is_store_key = after.opname == "STORE_SUBSCR" or (after.opname, after.arg) == ("COPY", 2)
            loads["attribute", step.argval] += not is_store_key
        elif verb == "LOAD" and type(step.argval) is int and _is_subscript(after):
            # A superinstruction, such as STORE_FAST_LOAD_FAST, has two names and loads the second one last.
            container = before.argval[-1] if "FAST" in before.opname and type(before.argval) is tuple else before.argval
            loads["attribute", f"{container}[]"] += 1
        elif verb == "LOAD" and noun in _KINDS:
            loads[_KINDS[noun], step.argval] += 1
        elif verb == "STORE" and noun in _KINDS and before.opname == "BINARY_OP" and "=" in before.argrepr:
            loads[_KINDS[noun], step.argval] -= 1
    own = [
        {name for (of, name), n in loads.items() if of == kind and n > 0} for kind in ("attribute", "global", "cell")
    ]
    return Reads(*(frozenset(names.union(*(found[i] for found in inner))) for i, names in enumerate(own)))
