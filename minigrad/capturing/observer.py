"""Watches a call at the level of Python, where our kernels' `data_ptr()` shows and routing stays as it is."""

import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from minigrad.capturing import graphs, private
from minigrad.capturing.errors import CaptureError, refusal
from minigrad.capturing.optimizers import Steps
from minigrad.core import router
from minigrad.core.private import disable_torch_function, has_storage, is_transform_active

_READ_BACK = {"item", "tolist", "numpy", "cpu", "equal", "allclose", "is_nonzero", "__array__", "__contains__"}
_READ_BACK |= {"__bool__", "__int__", "__float__", "__complex__", "__index__", "__repr__"}
_DATA_SHAPED = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}
_LAYOUT = {"__get__", "size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "is_complex", "__len__"}
_NORMALISATIONS = {"batch_norm", "instance_norm"}  # these update statistics and leave their versions
_GRAD: Any = Tensor.grad


def tensors_in(items: Iterable[Any]) -> Iterator[Tensor]:
    for x in items:
        if isinstance(x, Tensor):
            yield x
        elif isinstance(x, (tuple, list)):
            yield from tensors_in(x)


def has_address(x: Tensor) -> bool:
    plain = type(x).__torch_dispatch__ is Tensor.__torch_dispatch__ and not private.is_wrapped(x)
    return plain and x.layout == torch.strided and has_storage(x) and not (x.is_nested or x.is_meta)


def version(x: Tensor) -> int:
    return 0 if x.is_inference() else private.version(x)


def ancestors(roots: Iterable[Any]) -> set[Any]:
    """The nodes of the autograd graph behind these tensors or edges."""
    waiting, found = [getattr(root, "grad_fn", None) or getattr(root, "node", None) for root in roots], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += (inner for inner, _ in node.next_functions)
    return found


def global_hooks() -> dict[int, Any]:
    """The hooks for all modules by their numbers, but for observers', which other threads add at any time."""
    found = [item for hooks in private.GLOBAL_HOOKS if hooks for item in list(hooks.items())]
    return {number: hook for number, hook in found if type(getattr(hook, "__self__", None)) is not Observer}


def _is_minigrad_op(func: Any) -> bool:
    """Whether `func` is a registered minigrad op, or minigrad code called it from inside the observed function."""
    if str(func).startswith("minigrad."):
        return True
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if module == "minigrad.capturing.warmup":
            break
        if module.startswith("minigrad.") and not module.startswith("minigrad.capturing."):
            return True
    return False


class Memory:
    """A storage that the call used. Nothing here keeps it alive, so that a recording can reuse what it frees."""

    def __init__(self, x: Tensor, made: bool) -> None:
        storage = x.untyped_storage()
        self.storage, self.address, self.on_device = weakref.ref(storage), storage.data_ptr(), graphs.on_device(x)
        self.made = made  # certainly by this call; others may be too
        self.read = self.written = False


class Observer(TorchFunctionMode):
    """With `steps`, the call is being recorded, and what a graph cannot hold is refused before it runs."""

    def __init__(self, steps: Steps | None = None) -> None:
        super().__init__()
        self._steps, self._thread = steps, threading.get_ident()
        self._live: dict[int, Memory] = {}
        self._refused = ""
        self.memories: list[Memory] = []
        self.operands = WeakIdKeyDictionary()  # those that may come from outside, with their first versions
        self.grads = WeakIdKeyDictionary()  # tensors whose `.grad` was used, and whether it was set before a backward
        self.owners = WeakIdKeyDictionary()  # modules that ran, and optimizers that stepped
        self.generators: dict[int, torch.Generator] = {}
        self.devices: set[torch.device] = set()
        self.spent: set[Any] = set()  # autograd nodes that a backward pass has freed
        self.differentiated = self.manages_autograd = False
        self.uses_reference = False  # minigrad ops ran without Triton, so they may synchronize with the host

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(register_module_forward_pre_hook(self._note))
            stack.enter_context(register_optimizer_step_pre_hook(self._before_step))
            stack.enter_context(register_optimizer_step_post_hook(self._after_step))
            stack.enter_context(private.around_backward(self._backward))
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(self)
            yield
        if self._refused:  # the function caught it, and took a path that a plain call would not
            raise CaptureError(self._refused)

    def memory(self, x: Tensor) -> Memory | None:
        found = self._live.get(private.storage_id(x)) if has_address(x) else None
        return found if found and found.storage() is not None else None

    def is_live(self, x: Tensor) -> bool:
        """Whether a backward pass can start at `x`. A training step has used up the autograd graph of its loss."""
        return x.grad_fn is not None and (not self.spent or self.spent.isdisjoint(ancestors([x])))

    def _note(self, owner: Any, *_: Any) -> None:
        if not is_compiling() and threading.get_ident() == self._thread:
            self.owners[owner] = None

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._note(optimizer)
        if self._steps is not None and threading.get_ident() == self._thread:
            self._steps.before_step(optimizer)

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if self._steps is not None and threading.get_ident() == self._thread:
            self._steps.after_step(optimizer)

    def _backward(self, run: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
        self.differentiated = True
        if not (args[1] if args[1:] else kwargs.get("keep_graph")):
            with disable_torch_function():
                self.spent |= {node for node in ancestors(roots) if not hasattr(node, "variable")}
        with self:
            return run(roots, *args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_compiling():
            return func(*args, **kwargs)
        try:
            return self._watch(func, args, kwargs)
        except CaptureError as error:
            self._refused = str(error)
            raise

    def _watch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "").partition(".")[0]
        with disable_torch_function():
            operands = [x for x in tensors_in((*args, *kwargs.values())) if has_address(x)]
            written = self._before(func, name, args, kwargs, operands)
            versions = list(map(version, operands))
        result = func(*args, **kwargs)
        with disable_torch_function():
            written += [x for x, was in zip(operands, versions, strict=True) if version(x) != was]
            self._after(name, result, operands, written)
        return result

    def _meet(self, x: Tensor, made: bool) -> Memory:
        found = self.memory(x)
        if found is None:
            found = self._live[private.storage_id(x)] = Memory(x, made)
            self.memories.append(found)
        if found.on_device:
            self.devices.add(x.device)
        return found

    def _before(self, func: Any, name: str, args: Any, kwargs: dict[str, Any], operands: list[Tensor]) -> list[Tensor]:
        if getattr(func, "__self__", None) is _GRAD:
            self.grads[args[0]] = self.grads.get(args[0]) or (name != "__get__" and not self.differentiated)
        self.manages_autograd |= bool(private.saved_tensor_hooks()) or is_transform_active()
        if not (router.HAS_TRITON or self.uses_reference):
            self.uses_reference = _is_minigrad_op(func)
        for x in operands:
            memory = self._meet(x, made=False)
            memory.read = memory.read or name not in _LAYOUT
            if not memory.made:
                self.operands.setdefault(x, version(x))
        self.generators.update({id(x): x for x in (*args, *kwargs.values()) if isinstance(x, torch.Generator)})
        written = list(tensors_in([kwargs.get("out")]))
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__") and name != "requires_grad_"):
            written += tensors_in(args[:1])
        elif name in _NORMALISATIONS and kwargs.get("training", kwargs.get("use_input_stats", True)):
            written += tensors_in((*args[1:], kwargs.get("running_mean"), kwargs.get("running_var")))
        elif name == "data_ptr" and not sys._getframe(3).f_globals.get("__name__", "").startswith("minigrad."):
            written += operands  # a foreign kernel may do anything with it
        if self._steps is not None:
            self._refuse_early(name, operands, written)
        return written

    def _refuse_early(self, name: str, operands: list[Tensor], written: list[Tensor]) -> None:
        if operands and graphs.on_device(operands[0]):
            if name in _READ_BACK or (name == "__format__" and not operands[0].ndim):
                raise refusal(
                    f"waits for the GPU to read a value (`{name}`)", "Return the tensor, and read it outside."
                )
            if name in _DATA_SHAPED:
                raise refusal(f"makes a tensor whose shape depends on data (`{name}`)", "Use a mask of fixed shape.")
        if name != "data_ptr":
            self._refuse_host_writes(name, written)

    def _refuse_host_writes(self, name: str, written: list[Tensor]) -> None:
        if any((memory := self.memory(x)) and not memory.on_device and not memory.made for x in written):
            raise refusal(f"changes a CPU tensor (`{name}`)", "Keep the tensor on the GPU, or change it between calls.")

    def _after(self, name: str, result: Any, operands: list[Tensor], written: list[Tensor]) -> None:
        for x in written:
            if memory := self.memory(x):
                memory.written = True
        results = [x for x in tensors_in([result]) if has_address(x)]
        for x in results:
            self._meet(x, made=name != "__get__")
        if self._steps is not None and name not in ("data_ptr", "__get__"):
            self._refuse_host_writes(name, written)
            fetched = name in ("to", "copy_") and results and not graphs.on_device(results[0])
            if fetched and graphs.on_device(operands[-1 if name == "copy_" else 0]):
                raise refusal("copies a tensor to the CPU", "Return the tensor, and copy it outside.")
