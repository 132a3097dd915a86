"""Check an imported model against the CPU reference and ONNX Runtime."""

import copy
import importlib.util
from collections.abc import Iterator
from contextlib import AbstractContextManager

import numpy as np
import torch

from minigrad.onnx_frontend.errors import escape_unprintable
from minigrad.onnx_frontend.inputs import InputSpec
from minigrad.onnx_frontend.module import OnnxModule
from minigrad.onnx_frontend.tensors import NUMPY_DTYPES

Arrays = dict[str, np.ndarray]

# The maximum error relative to the output's largest value, by the output's dtype. Other dtypes must be equal.
_TOLERANCES = {"float64": 1e-4, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}


def generate_inputs(specs: list[InputSpec], dims: dict[str, int]) -> Arrays:
    """Return seeded normal floats, and integers of 0 or 1, which are valid as token ids, masks and most indices."""
    dimension_names = {size for spec in specs for size in spec.shape or () if isinstance(size, str)}
    if unknown := sorted(dims.keys() - dimension_names):
        raise ValueError(f"no input has a dimension named {unknown[0]!r}; the names are {sorted(dimension_names)}")
    generator, sizes, feeds = np.random.default_rng(0), dict(dims), {}
    for spec in specs:
        if spec.shape is None or spec.dtype is None:
            raise ValueError(
                f"input {spec.name!r} declares no shape or dtype, so it cannot be generated; use --no-compare"
            )
        shape = []
        for axis, size in enumerate(spec.shape):
            default = 16 if axis else 2
            if isinstance(size, str):
                size = sizes.get(size, default) if size == "?" else sizes.setdefault(size, default)
            shape.append(size)
        values = generator.standard_normal(shape) if spec.dtype.is_floating_point else generator.integers(0, 2, shape)
        feeds[spec.name] = np.asarray(values).astype(NUMPY_DTYPES[spec.dtype])
    return feeds


def compute_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return `max|actual - expected| / max|expected|` over finite values, or inf if shapes, NaNs or infs differ."""
    if actual.shape != expected.shape:
        return np.inf
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected) & np.isfinite(actual)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return np.inf
    return float(
        np.abs(actual[finite] - expected[finite]).max(initial=0) / (np.abs(expected[finite]).max(initial=0) or 1)
    )


def disable_tf32() -> AbstractContextManager[None]:
    """Return a context that disables cuDNN's default of TF32, whose 10-bit mantissa would hide other differences."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


def compare_outputs(module: OnnxModule, path: str, feeds: Arrays, device: torch.device) -> Iterator[tuple[str, bool]]:
    """For each reference implementation, yield a line of report and a flag that is False if the outputs differ."""
    with disable_tf32():
        outputs = module.run(feeds)
    if device.type == "cpu":
        yield "CPU reference: ran; it is what the module uses on the CPU", True
    else:
        yield _format_comparison("CPU reference", outputs, copy.deepcopy(module).cpu().run(feeds))
    if importlib.util.find_spec("onnxruntime") is None:
        yield "ONNX Runtime: not installed", True
        return
    try:
        expected = _run_onnxruntime(path, feeds, module.output_names)
    except Exception as error:  # ONNX Runtime's exceptions have no common base class of their own.
        yield f"ONNX Runtime: cannot run this model: {escape_unprintable(error)}", True
    else:
        yield _format_comparison("ONNX Runtime", outputs, expected)


def _run_onnxruntime(path: str, feeds: Arrays, names: list[str]) -> Arrays:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return dict(zip(names, session.run(names, feeds), strict=True))


def _format_comparison(reference_name: str, outputs: Arrays, expected: Arrays) -> tuple[str, bool]:
    errors = {name: compute_relative_error(array, expected[name]) for name, array in outputs.items()}
    mismatched_names = [name for name, error in errors.items() if error > _TOLERANCES.get(outputs[name].dtype.name, 0)]
    status = f"DIFFERS in {', '.join(map(escape_unprintable, mismatched_names))}" if mismatched_names else "matches"
    return (
        f"{reference_name}: {status} (largest error {max(errors.values()):.1e} of the output's scale)",
        not mismatched_names,
    )
