"""Traversal of the nested tuples, lists and dicts that a traced function returns."""

import copy
from collections.abc import Callable
from typing import Any

import torch


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Return a copy of `tree` with `function` applied to each leaf. A `torch.Size` is a leaf."""
    if isinstance(tree, dict):
        mapped = copy.copy(tree)
        mapped.update({key: map_leaves(function, x) for key, x in tree.items()})
        return mapped
    if isinstance(tree, (tuple, list)) and not isinstance(tree, torch.Size):
        children = [map_leaves(function, x) for x in tree]
        return type(tree)(*children) if hasattr(tree, "_fields") else type(tree)(children)
    return function(tree)


def get_leaves(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(leaves.append, tree)
    return leaves
