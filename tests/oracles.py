"""Independent oracles for the indexing ops, as NumPy loops, and helpers that create and compare tensors."""

import numpy as np
import torch

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
DTYPES = [*FLOATS, torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64, torch.bool]
REDUCTIONS = ["none", "add", "mul", "max", "min", "mean"]
LAYOUTS = ["dense", "transposed", "stepped", "offset"]


def create_sample(shape, dtype, device):
    """Return small values whose sums are exact in every dtype, with many ties and zeros."""
    if dtype == torch.bool:
        return torch.randint(0, 2, shape).bool().to(device)
    values = torch.randint(0 if dtype == torch.uint8 else -3, 4, shape)
    return (values / 2 if dtype.is_floating_point else values).to(dtype).to(device)


def apply_layout(x, layout):
    """Return the values of `x` with the strides and storage offset that `layout` names."""
    if layout == "transposed":
        reversed_dims = list(reversed(range(x.ndim)))
        return x.permute(reversed_dims).contiguous().permute(reversed_dims)
    if layout == "stepped":
        return torch.stack([x, torch.zeros_like(x)], -1)[..., 0]
    if layout == "offset":
        return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)
    return x


def convert_to_numpy(x):
    x = x.detach().cpu()
    return x.double().numpy() if x.is_floating_point() else x.long().numpy()


def gather_nd(data, indices, batch_dims=0):
    source, tuples = convert_to_numpy(data), convert_to_numpy(indices)
    output = np.zeros(tuples.shape[:-1] + source.shape[batch_dims + tuples.shape[-1] :], source.dtype)
    for position in np.ndindex(tuples.shape[:-1]):
        output[position] = source[position[:batch_dims] + tuple(tuples[position])]
    return torch.tensor(output).to(data.dtype)


def scatter_nd(data, indices, updates, reduce):
    output, tuples, values = convert_to_numpy(data).copy(), convert_to_numpy(indices), convert_to_numpy(updates)
    term_count = np.ones_like(output)
    combine = {"none": lambda _, new: new, "mul": np.multiply, "max": np.maximum, "min": np.minimum}.get(reduce, np.add)
    for position in np.ndindex(tuples.shape[:-1]):
        output[tuple(tuples[position])] = combine(output[tuple(tuples[position])], values[position])
        term_count[tuple(tuples[position])] += 1
    if reduce == "mean":
        output = output / term_count if data.is_floating_point() else output // term_count
    return torch.tensor(output).to(data.dtype)


def compute_row_sums(index, values, size):
    output = np.zeros((size, *values.shape[index.ndim :]))
    np.add.at(output, convert_to_numpy(index), convert_to_numpy(values))
    return torch.tensor(output)


def assert_equal(actual, expected):
    expected = expected if isinstance(expected, torch.Tensor) else torch.tensor(expected, dtype=actual.dtype)
    torch.testing.assert_close(actual.detach().cpu(), expected.detach().cpu(), rtol=0, atol=0, equal_nan=True)


def run_with_gradients(fn, *inputs):
    """Return `fn`'s outputs, then its floating-point inputs' gradients for output gradients that sum exactly."""
    leaves = [x.detach().requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs]
    result = fn(*leaves)
    outputs = [result] if torch.is_tensor(result) else list(result)
    differentiable_outputs = [y for y in outputs if y.requires_grad]
    if not differentiable_outputs:
        return outputs
    output_grads = [
        (torch.arange(y.numel(), device=y.device) % 5 - 2).view(y.shape).to(y.dtype) for y in differentiable_outputs
    ]
    differentiable_inputs = [x for x in leaves if torch.is_tensor(x) and x.requires_grad]
    return outputs + list(
        torch.autograd.grad(differentiable_outputs, differentiable_inputs, output_grads, materialize_grads=True)
    )


def assert_matches_torch(actual_fn, expected_fn, *inputs, **tolerances):
    """Assert equal values, dtypes and gradients. `expected_fn` runs on the CPU."""
    expected = run_with_gradients(expected_fn, *(x.cpu() if torch.is_tensor(x) else x for x in inputs))
    actual = [x.cpu() for x in run_with_gradients(actual_fn, *inputs)]
    torch.testing.assert_close(actual, expected, equal_nan=True, **(tolerances or {"rtol": 0, "atol": 0}))
