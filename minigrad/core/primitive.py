"""`Primitive`: an op with a kernel launcher, a reference implementation, a gradient and a registered form."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from minigrad.core import router
from minigrad.core.private import get_fast_apply, has_storage
from minigrad.core.router import Route, build_dispatch_table, dynamo_state, force_reference, select_route
from minigrad.kernels.runtime import index_errors

Arguments = tuple[Any, ...]
Outputs = Tensor | tuple[Tensor, ...] | None
Gradients = tuple[Tensor | None, ...]


class _Schema(NamedTuple):
    name: str
    signature: str  # everything after the name
    parameters: list[str]  # declarations such as "Tensor? weight"
    tensor_count: int
    mutated_indices: list[int]  # into `parameters`


def _parse_schema(schema: str) -> _Schema:
    name, _, rest = schema.partition("(")
    parameters = rest.rpartition(") ->")[0].split(", ")
    tensor_count = sum(parameter.startswith("Tensor") for parameter in parameters)
    mutated_indices = [i for i, parameter in enumerate(parameters) if "!" in parameter]
    return _Schema(name, f"({rest}", parameters, tensor_count, mutated_indices)


class PrimitiveFunction(torch.autograd.Function):
    """The autograd Function of a `Primitive`. A subclass defines `save_context` and `compute_gradients`."""

    @staticmethod
    def save_context(ctx: Any, arguments: Arguments, output: Any) -> None:
        """Save on `ctx` what `compute_gradients` needs. `output` is a tuple if the op has several outputs."""
        raise NotImplementedError

    @staticmethod
    def compute_gradients(ctx: Any, *output_grads: Any) -> Gradients:
        """Given a gradient for each output, return a gradient or None for each differentiable argument."""
        raise NotImplementedError

    @classmethod
    def forward(cls, ctx: Any, *inputs: Any) -> Any:
        # The differentiable tensors, then all else as one input: autograd spends time on each input that it inspects.
        implementation, arguments = inputs[-1]
        output = implementation(*arguments)
        cls.save_context(ctx, arguments, output)
        return output

    @classmethod
    def backward(cls, ctx: Any, *output_grads: Tensor) -> Gradients:
        for grad in output_grads:
            if grad is not None and not has_storage(grad):
                with force_reference():
                    return *cls.compute_gradients(ctx, *output_grads), None
        return *cls.compute_gradients(ctx, *output_grads), None


class Primitive:
    """An op that runs on every `Route`. Call it with positional arguments, in the order of its schema.

    `launcher`, `reference`, `cpu` and `fake` take those arguments too. They return a tensor, a tuple of tensors or
    None, as the schema declares. Outputs are contiguous and alias no argument.

    Args:
        schema: as for `torch.library`, with the tensor arguments first. The op is registered as
            `torch.ops.minigrad.<name>`, and as `<name>_checked` for traced `mg.checked()` blocks.
        function: the autograd Function.
        differentiable_count: the number of leading arguments that get gradients.
        launcher: the kernel launcher, as "module:function".
        reference: the implementation in PyTorch ops, which autograd and `torch.func` differentiate themselves.
        fake: returns empty outputs of the right shapes and dtypes, for tracers.
        cpu: a faster `reference` for eager calls on CPU tensors.
        cpu_supports_autograd: given the arguments, whether autograd may differentiate `cpu` itself, which is faster
            than `function`.
    """

    def __init__(
        self,
        schema: str,
        *,
        function: type[PrimitiveFunction],
        differentiable_count: int,
        launcher: str | Callable[..., Any],
        reference: Callable[..., Any],
        fake: Callable[..., Any],
        cpu: Callable[..., Any] | None = None,
        cpu_supports_autograd: Callable[..., bool] = lambda *_: False,
    ) -> None:
        parsed_schema = _parse_schema(schema)
        if parsed_schema.mutated_indices:
            raise ValueError(f"a schema with mutated arguments needs MutatingPrimitive, got {schema!r}")
        self._tensor_count = parsed_schema.tensor_count
        apply, cpu = get_fast_apply(function), cpu or reference
        differentiable = slice(differentiable_count)

        def launch_with_grad(*arguments: Any) -> Any:
            return apply(*arguments[differentiable], (table[Route.KERNELS], arguments))

        def compute_on_cpu_detached(*arguments: Any) -> Outputs:
            # Autograd forbids in-place changes to a view that a Function returns.
            return _map_outputs(Tensor.detach, cpu(*arguments))

        def compute_on_cpu_with_grad(*arguments: Any) -> Any:
            if cpu_supports_autograd(*arguments):
                return cpu(*arguments)
            return apply(*arguments[differentiable], (compute_on_cpu_detached, arguments))

        table = build_dispatch_table(launcher=launcher, launcher_with_grad=launch_with_grad, reference=reference)
        table[Route.CPU], table[Route.CPU_WITH_GRAD] = cpu, compute_on_cpu_with_grad
        self.dispatch_table = table
        table[Route.TRACED] = self._register_ops(parsed_schema, fake, function)

    def __call__(self, *arguments: Any) -> Any:
        return self.dispatch_table[select_route(arguments[: self._tensor_count])](*arguments)

    def flatten_arguments(self, arguments: Arguments) -> Arguments:
        """Return the registered op's arguments. An op whose implementations take a record overrides this."""
        return arguments

    def unflatten_arguments(self, flat_arguments: Arguments) -> Arguments:
        """The inverse of `flatten_arguments`."""
        return flat_arguments

    def _register_ops(
        self, schema: _Schema, fake: Callable[..., Any], function: type[PrimitiveFunction] | None
    ) -> Callable[..., Any]:
        """Register the op and its checked variant, and return the implementation for `Route.TRACED`."""
        name, parameters = schema.name, schema.parameters
        mutated_names = [parameters[i].split()[-1] for i in schema.mutated_indices]

        def compute(*flat_arguments: Any) -> Outputs:
            """Run below autograd. Tracing is over, so only the device selects the implementation."""
            first = next(x for x in flat_arguments if x is not None)
            # The dispatcher passes `int[]` as a list, but launch plans need hashable keys.
            arguments = self.unflatten_arguments(tuple([tuple(x) if type(x) is list else x for x in flat_arguments]))
            if router.HAS_TRITON and (first.is_cpu if router.INTERPRETED else first.is_cuda):
                return self.dispatch_table[Route.KERNELS](*arguments)
            with torch.no_grad():
                output = self.dispatch_table[Route.CPU if first.is_cpu else Route.REFERENCE](*arguments)
                return _map_outputs(Tensor.contiguous, output)

        def compute_checked(*flat_arguments: Any) -> Outputs:
            with index_errors.checked():
                return compute(*flat_arguments)

        def register_op(op_name: str, implementation: Callable[..., Outputs]) -> Callable[..., Any]:
            definition = torch.library.custom_op(
                f"minigrad::{op_name}", implementation, mutates_args=mutated_names, schema=schema.signature
            )
            definition.register_fake(lambda *flat_arguments: fake(*self.unflatten_arguments(flat_arguments)))
            if function is not None:

                def save_context(ctx: Any, inputs: Arguments, output: Any) -> None:
                    function.save_context(ctx, self.unflatten_arguments(inputs), output)

                def compute_gradients(ctx: Any, *output_grads: Tensor) -> Gradients:
                    return (*function.backward(ctx, *output_grads), *[None] * len(parameters))[: len(parameters)]

                definition.register_autograd(compute_gradients, setup_context=save_context)
            return getattr(torch.ops.minigrad, op_name).default

        op, checked_op = register_op(name, compute), register_op(f"{name}_checked", compute_checked)
        return lambda *arguments: (checked_op if dynamo_state.is_checked else op)(*self.flatten_arguments(arguments))


class MutatingPrimitive(Primitive):
    """A `Primitive` that writes to the arguments which its schema marks, as in `Tensor(a!) cache`.

    A call that needs no gradient runs in place, and increments the version counters of those arguments.

    `torch.library` accepts no gradient for a mutating op. A call that needs one therefore runs the functional variant,
    `<name>_functional`, and copies the updated values back with `copy_`, which applies PyTorch's rules for leaves and
    views. `function` differentiates that variant, whose outputs are the op's own followed by the updated value of each
    mutated argument. To use an updated value in backward, save that output; to use an earlier value, save a clone.

    The arguments are those of `Primitive`. Mutated arguments cannot be optional.
    """

    def __init__(
        self,
        schema: str,
        *,
        function: type[PrimitiveFunction],
        differentiable_count: int,
        launcher: str | Callable[..., Any],
        reference: Callable[..., Any],
        fake: Callable[..., Any],
        cpu: Callable[..., Any] | None = None,
    ) -> None:
        parsed_schema = _parse_schema(schema)
        name, _, parameters, self._tensor_count, mutated_indices = parsed_schema
        cpu = cpu or reference
        output_count = schema.partition("->")[2].count("Tensor")

        def make_functional(implementation: Callable[..., Outputs]) -> Callable[..., Outputs]:
            def compute_on_clones(*arguments: Any) -> Outputs:
                clones = {i: arguments[i].clone(memory_format=torch.contiguous_format) for i in mutated_indices}
                output = implementation(*[clones.get(i, x) for i, x in enumerate(arguments)])
                return _pack_outputs([*_unpack_outputs(output), *clones.values()])

            return compute_on_clones

        def compute_with_grad(*arguments: Any) -> Outputs:
            outputs = _unpack_outputs(functional(*arguments))
            for i, updated in zip(mutated_indices, outputs[output_count:], strict=True):
                arguments[i].copy_(updated if i < differentiable_count else updated.detach())
            return _pack_outputs(outputs[:output_count])

        def launch(*arguments: Any) -> Any:
            output = launch_table[Route.KERNELS](*arguments)
            increment_version([arguments[i] for i in mutated_indices])  # PyTorch does not see a kernel's writes
            return output

        def trace(*arguments: Any) -> Any:
            tensors = [x for x in arguments[: self._tensor_count] if x is not None]
            requires_grad = torch.is_grad_enabled() and any([x.requires_grad for x in tensors])
            return (compute_with_grad if requires_grad else mutating_op)(*arguments)

        functional_parameters = ", ".join(re.sub(r"\(\w+!\)", "", parameter) for parameter in parameters)
        functional_outputs = ", ".join(["Tensor"] * (output_count + len(mutated_indices)))
        functional = Primitive(
            f"{name}_functional({functional_parameters}) -> ({functional_outputs})",
            function=function,
            differentiable_count=differentiable_count,
            launcher=make_functional(lambda *arguments: launch_table[Route.KERNELS](*arguments)),
            reference=make_functional(reference),
            fake=make_functional(fake),
            cpu=make_functional(cpu),
        )
        launch_table = build_dispatch_table(
            launcher=launcher, launcher_with_grad=compute_with_grad, reference=reference
        )
        mutating_op = self._register_ops(parsed_schema, fake, None)
        self.dispatch_table = launch_table | {
            Route.KERNELS: launch,
            Route.TRACED: trace,
            Route.CPU: cpu,
            Route.CPU_WITH_GRAD: compute_with_grad,
        }


def _unpack_outputs(output: Outputs) -> Sequence[Tensor]:
    return () if output is None else (output,) if isinstance(output, Tensor) else output


def _pack_outputs(outputs: Sequence[Tensor]) -> Outputs:
    return None if not outputs else outputs[0] if len(outputs) == 1 else tuple(outputs)


def _map_outputs(convert: Callable[[Tensor], Tensor], output: Outputs) -> Outputs:
    return convert(output) if isinstance(output, Tensor) else output and tuple(map(convert, output))
