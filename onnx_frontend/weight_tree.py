"""Register weights on a module so that their `state_dict` keys are their ONNX names.

`encoder.layer.0.bias` becomes the attribute `bias` of nested submodules, as in the model that was exported. A name that
is not a valid attribute path (`a.b` when `a` is also a weight, an empty component, a reserved component such as
`forward`, special characters) is registered as `_renamed.weight<n>`, and two hooks translate that to and from the ONNX
name in `state_dict` and `load_state_dict`.

Pickles store the names and attributes of the three classes in this module.
"""

import keyword
import re
from typing import Any

from torch import Tensor, nn

from minigrad.core.private import get_registered_member

# torch.fx writes attribute names into Python source unescaped, so they may contain only these characters.
_SAFE_ATTRIBUTE_NAME = re.compile(r"[A-Za-z0-9_:/-]+")
_RENAMED_PREFIX = "_renamed"


class Weights(nn.Module):
    """A container for the weights whose names share a prefix."""


class WeightTree:
    """The attribute path of each weight in `state`, which the constructor registers on `root`.

    It holds names only, so it remains valid for copies of the module and for replaced parameters.
    """

    def __init__(self, root: nn.Module, state: dict[str, Tensor]) -> None:
        # Tree node 0 is `root`, and `_steps[i]` is the parent index and attribute name of tree node `i + 1`.
        self._steps: list[tuple[int, str]] = []
        self._leaves: list[int] = []  # The tree node index of each weight.
        self._renamed: dict[str, str] = {}  # Maps `_renamed.weight<n>` to the ONNX name.
        reserved_on_root, reserved_on_child = {*dir(root), _RENAMED_PREFIX}, set(dir(Weights()))
        modules: dict[tuple[str, ...], tuple[int, nn.Module]] = {(): (0, root)}
        for key, tensor in state.items():
            path = tuple(key.split("."))
            if not _is_valid_path(path, state, reserved_on_root, reserved_on_child):
                path = (_RENAMED_PREFIX, f"weight{len(self._renamed)}")
                self._renamed[".".join(path)] = key
            for depth, name in enumerate(path[:-1]):
                if path[: depth + 1] not in modules:
                    parent_index, parent = modules[path[:depth]]
                    parent.add_module(name, child := Weights())
                    modules[path[: depth + 1]] = self._add_node(parent_index, name), child
            parent_index, parent = modules[path[:-1]]
            if isinstance(tensor, nn.Parameter):
                parent.register_parameter(path[-1], tensor)
            else:
                parent.register_buffer(path[-1], tensor)
            self._leaves.append(self._add_node(parent_index, path[-1]))
        if self._renamed:
            root.register_state_dict_post_hook(_Rename(self._renamed))
            root.register_load_state_dict_pre_hook(_Rename({key: path for path, key in self._renamed.items()}))

    def _add_node(self, parent_index: int, name: str) -> int:
        self._steps.append((parent_index, name))
        return len(self._steps)

    def get_weights(self, root: nn.Module) -> list[Tensor]:
        """Return the weights that are currently registered on `root`, in the order of `state`."""
        nodes: list[Any] = [root]
        for parent_index, name in self._steps:
            parent = nodes[parent_index]
            member = get_registered_member(parent, name)
            nodes.append(getattr(parent, name) if member is None else member)
        return [nodes[index] for index in self._leaves]


def _is_valid_path(
    path: tuple[str, ...], state: dict[str, Tensor], reserved_on_root: set[str], reserved_on_child: set[str]
) -> bool:
    return (
        all(_SAFE_ATTRIBUTE_NAME.fullmatch(name) and not keyword.iskeyword(name) for name in path)
        and path[0] not in reserved_on_root
        and reserved_on_child.isdisjoint(path[1:])
        and not any(".".join(path[:depth]) in state for depth in range(1, len(path)))
    )


class _Rename:
    """A `state_dict` or `load_state_dict` hook that renames each key in `names` to its value."""

    def __init__(self, names: dict[str, str]) -> None:
        self.names = names

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        # All keys are removed before any is inserted, since a new key may equal another old key.
        renamed = {prefix + new: state.pop(prefix + old) for old, new in self.names.items() if prefix + old in state}
        state.update(renamed)
