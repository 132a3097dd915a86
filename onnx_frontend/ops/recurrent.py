"""RNN, GRU and LSTM. They run on PyTorch's fused layers where those are equivalent, and otherwise step by step."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import minigrad as mg
from minigrad.onnx_frontend.ops.axes import check_shape
from minigrad.onnx_frontend.registry import Floats, Weight, op

Direction = Literal["forward", "reverse", "bidirectional"]
ActivationName = Literal[
    "Relu",
    "Tanh",
    "Sigmoid",
    "Softsign",
    "Softplus",
    "LeakyRelu",
    "ThresholdedRelu",
    "Elu",
    "Affine",
    "ScaledTanh",
    "HardSigmoid",
]
Activation = Callable[[Tensor], Tensor]
States = list[Tensor]

# For each activation: its function, and the default values of its alpha and beta parameters, if it has any.
ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "Relu": (mg.relu, ()),
    "Tanh": (torch.tanh, ()),
    "Sigmoid": (torch.sigmoid, ()),
    "Softsign": (F.softsign, ()),
    "Softplus": (F.softplus, ()),
    "LeakyRelu": (F.leaky_relu, (0.01,)),
    "ThresholdedRelu": (lambda x, alpha: F.threshold(x, alpha, 0), (1.0,)),
    "Elu": (F.elu, (1.0,)),
    "Affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "ScaledTanh": (lambda x, alpha, beta: alpha * torch.tanh(beta * x), (1.0, 1.0)),
    "HardSigmoid": (lambda x, alpha, beta: mg.clamp(alpha * x + beta, 0, 1), (0.2, 0.5)),
}


def build_activations(names: Sequence[str], alphas: Floats | None, betas: Floats | None) -> list[Activation]:
    """Bind each activation to its parameters. Only those that have an alpha or a beta consume a list entry."""
    remaining, functions = [list(alphas or ()), list(betas or ())], []
    for name in names:
        function, defaults = ACTIVATIONS[name]
        arguments = [
            remaining[parameter_index].pop(0) if remaining[parameter_index] else default
            for parameter_index, default in enumerate(defaults)
        ]
        functions.append(functools.partial(_apply_activation, function, arguments))
    return list(functions)


def _apply_activation(function: Callable[..., Tensor], arguments: list[float], x: Tensor) -> Tensor:
    return function(x, *arguments)


def _apply_clip(x: Tensor, clip: float | None) -> Tensor:
    return x if clip is None else mg.clamp(x, -clip, clip)


class _Layer(NamedTuple):
    """A recurrent node's inputs in time-major layout. `gates` is 1 for RNN, 3 for GRU and 4 for LSTM."""

    x: Tensor  # [time, batch, input_size]
    w: Tensor  # [directions, gates * hidden_size, input_size]
    r: Tensor  # [directions, gates * hidden_size, hidden_size]
    input_bias: Tensor  # [directions, gates * hidden_size]
    state_bias: Tensor  # [directions, gates * hidden_size]
    lengths: Tensor | None  # [batch]
    states: States  # each [directions, batch, hidden_size]
    direction: Direction
    layout: int

    def get_activation_names(self, names: Sequence[str] | None, defaults: list[str]) -> list[str]:
        """Return the activation names of all directions. RNN's schema lists two by default, even for one."""
        count = len(defaults) * len(self.w)
        if names and len(names) < count:
            raise ValueError(f"expected {count} activations, got {list(names)}")
        return list(names[:count]) if names else defaults * len(self.w)

    def run_fused(self, function: Callable[..., Any], gate_order: list[int]) -> list[Tensor]:
        """Run a fused PyTorch layer. `gate_order` holds the ONNX index of each of PyTorch's gates."""
        # cuDNN avoids a copy if the weights share one buffer, with all the matrices before all the biases.
        directions = range(len(self.w))
        parameters = [
            parameter[direction_index]
            for pair in ((self.w, self.r), (self.input_bias, self.state_bias))
            for direction_index in directions
            for parameter in pair
        ]
        flat_weights = torch.cat(
            [parameter.chunk(len(gate_order))[gate].flatten() for parameter in parameters for gate in gate_order]
        )
        chunks = flat_weights.split([parameter.numel() for parameter in parameters])
        views = [chunk.view(parameter.shape) for chunk, parameter in zip(chunks, parameters, strict=True)]
        weights = [
            views[start + 2 * direction_index + offset]
            for direction_index in directions
            for start in (0, 2 * len(directions))
            for offset in (0, 1)
        ]
        reverse = self.direction == "reverse"
        states = [state.to(flat_weights.dtype).contiguous() for state in self.states]
        x = (self.x.flip(0) if reverse else self.x).to(flat_weights.dtype)
        initial_states = states if len(states) > 1 else states[0]
        # cuDNN has a backward pass only in training mode, which is equivalent without dropout.
        with torch.autocast(x.device.type, enabled=False):  # oneDNN lacks a 16-bit LSTM on many processors.
            y, *final_states = function(
                x, initial_states, weights, True, 1, 0.0, torch.is_grad_enabled(), len(directions) == 2, False
            )
        return self._format_outputs(
            (y.flip(0) if reverse else y).unflatten(2, (len(directions), -1)).transpose(1, 2), final_states
        )

    def run_stepwise(self, compute_step: Callable[[int, Tensor, States], States]) -> list[Tensor]:
        """Call `compute_step(direction_index, projected_input, states)` at each time step to get the next states.

        Beyond a sequence's length, its states are unchanged and its output is 0.
        """
        outputs, final_states = [], []
        for direction_index in range(len(self.w)):
            projected = F.linear(self.x, self.w[direction_index], self.input_bias[direction_index]).unbind()
            reverse, steps = direction_index == 1 or self.direction == "reverse", range(len(projected))
            states, hidden = [state[direction_index] for state in self.states], []
            for step in reversed(steps) if reverse else steps:
                next_states = compute_step(direction_index, projected[step], states)
                if self.lengths is None:
                    states = next_states
                    hidden.append(next_states[0])
                else:
                    active = (self.lengths > step).unsqueeze(1)
                    states = [
                        mg.where(active, next_state, previous_state)
                        for next_state, previous_state in zip(next_states, states, strict=True)
                    ]
                    hidden.append(mg.where(active, next_states[0], 0))
            outputs.append(torch.stack(hidden[::-1] if reverse else hidden))
            final_states.append(states)
        return self._format_outputs(
            torch.stack(outputs, 1), [torch.stack(per_direction) for per_direction in zip(*final_states, strict=True)]
        )

    def _format_outputs(self, y: Tensor, final_states: States) -> list[Tensor]:
        return (
            [y.permute(2, 0, 1, 3), *(state.transpose(0, 1) for state in final_states)]
            if self.layout
            else [y, *final_states]
        )


def _build_layer(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial_states: list[Tensor | None],
    direction: Direction,
    layout: int,
    hidden_size: int | None,
    gate_count: int,
) -> _Layer:
    """Validate a node's inputs, convert them to time-major layout, and use zeros for the omitted ones."""
    x = x.transpose(0, 1) if layout else x
    direction_count, size = 2 if direction == "bidirectional" else 1, hidden_size or r.shape[-1]
    bias = w.new_zeros(direction_count, 2 * gate_count * size) if bias is None else bias
    state_shape = (direction_count, x.shape[1], size)
    states = [
        w.new_zeros(state_shape) if state is None else state.transpose(0, 1) if layout else state
        for state in initial_states
    ]
    expected = [
        ("W", w, (direction_count, gate_count * size, x.shape[2])),
        ("R", r, (direction_count, gate_count * size, size)),
        ("B", bias, (direction_count, 2 * gate_count * size)),
    ]
    for name, tensor, shape in [*expected, *(("an initial state", state, state_shape) for state in states)]:
        check_shape(name, tensor, shape)
    input_bias, state_bias = bias.chunk(2, 1)
    return _Layer(x, w, r, input_bias, state_bias, lengths, states, direction, layout)


@op("RNN", since=7, outputs=2)
def rnn(
    x: Tensor,
    w: Weight,
    r: Weight,
    bias: Weight | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    activation_alpha: Floats | None = None,
    activation_beta: Floats | None = None,
    activations: Sequence[ActivationName] | None = None,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
) -> list[Tensor]:
    layer = _build_layer(x, w, r, bias, sequence_lens, [initial_h], direction, layout, hidden_size, gate_count=1)
    names = layer.get_activation_names(activations, ["Tanh"])
    if names[0] == names[-1] and names[0] in ("Tanh", "Relu") and clip is None and sequence_lens is None:
        return layer.run_fused(torch.rnn_tanh if names[0] == "Tanh" else torch.rnn_relu, [0])
    functions = build_activations(names, activation_alpha, activation_beta)

    def compute_step(direction_index: int, projected: Tensor, states: States) -> States:
        return [
            functions[direction_index](
                _apply_clip(
                    projected + F.linear(states[0], r[direction_index], layer.state_bias[direction_index]), clip
                )
            )
        ]

    return layer.run_stepwise(compute_step)


@op("GRU", since=7, outputs=2)
def gru(
    x: Tensor,
    w: Weight,
    r: Weight,
    bias: Weight | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    activation_alpha: Floats | None = None,
    activation_beta: Floats | None = None,
    activations: Sequence[ActivationName] | None = None,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
    linear_before_reset: int = 0,
) -> list[Tensor]:
    """ONNX orders the gates update, reset, new; PyTorch reset, update, new."""
    layer = _build_layer(x, w, r, bias, sequence_lens, [initial_h], direction, layout, hidden_size, gate_count=3)
    names = layer.get_activation_names(activations, ["Sigmoid", "Tanh"])
    if names == ["Sigmoid", "Tanh"] * len(w) and linear_before_reset and clip is None and sequence_lens is None:
        return layer.run_fused(torch.gru, [1, 0, 2])
    functions, candidate_offset = build_activations(names, activation_alpha, activation_beta), 2 * r.shape[2]

    def compute_step(direction_index: int, projected: Tensor, states: States) -> States:
        (h,) = states
        (gate_activation, candidate_activation) = functions[2 * direction_index : 2 * direction_index + 2]
        b = layer.state_bias[direction_index]
        update, reset = gate_activation(
            _apply_clip(
                projected[:, :candidate_offset]
                + F.linear(h, r[direction_index, :candidate_offset], b[:candidate_offset]),
                clip,
            )
        ).chunk(2, 1)
        recurrent_term = F.linear(
            h if linear_before_reset else reset * h, r[direction_index, candidate_offset:], b[candidate_offset:]
        )
        candidate = candidate_activation(
            _apply_clip(
                projected[:, candidate_offset:] + (reset * recurrent_term if linear_before_reset else recurrent_term),
                clip,
            )
        )
        return [(1 - update) * candidate + update * h]

    return layer.run_stepwise(compute_step)


@op("LSTM", since=7, outputs=3)
def lstm(
    x: Tensor,
    w: Weight,
    r: Weight,
    bias: Weight | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Weight | None = None,
    *,
    activation_alpha: Floats | None = None,
    activation_beta: Floats | None = None,
    activations: Sequence[ActivationName] | None = None,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: Literal[0, 1] = 0,
) -> list[Tensor]:
    """ONNX orders the gates input, output, forget, cell; PyTorch input, forget, cell, output."""
    layer = _build_layer(
        x, w, r, bias, sequence_lens, [initial_h, initial_c], direction, layout, hidden_size, gate_count=4
    )
    default_names = ["Sigmoid", "Tanh", "Tanh"]
    names = layer.get_activation_names(activations, default_names)
    if (
        names == default_names * len(w)
        and not input_forget
        and clip is None
        and sequence_lens is None
        and peepholes is None
    ):
        return layer.run_fused(torch.lstm, [0, 2, 3, 1])
    functions = build_activations(names, activation_alpha, activation_beta)

    def compute_step(direction_index: int, projected: Tensor, states: States) -> States:
        (h, c) = states
        (gate_activation, candidate_activation, output_activation) = functions[
            3 * direction_index : 3 * direction_index + 3
        ]
        preactivations = (projected + F.linear(h, r[direction_index], layer.state_bias[direction_index])).chunk(4, 1)

        def compute_gate(gate_index: int, cell_state: Tensor) -> Tensor:
            total = (
                preactivations[gate_index]
                if peepholes is None
                else preactivations[gate_index] + peepholes[direction_index].chunk(3)[gate_index] * cell_state
            )
            return gate_activation(_apply_clip(total, clip))

        input_gate = compute_gate(0, c)
        c = (1 - input_gate if input_forget else compute_gate(2, c)) * c + input_gate * candidate_activation(
            _apply_clip(preactivations[3], clip)
        )
        return [compute_gate(1, c) * output_activation(c), c]

    return layer.run_stepwise(compute_step)
