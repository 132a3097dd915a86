"""Check real models: their outputs against ONNX Runtime, their weight gradients against PyTorch, and their load time.

    python -m scripts.check_models [PATTERN] [--device cuda] [--folder DIR]

It needs onnxruntime, onnxscript, transformers and timm, and prints a Markdown table.
"""

import argparse
import copy
import re
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import onnxruntime
import torch
from torch import Tensor, nn

import minigrad as mg
from minigrad.cli.comparison import compute_relative_error
from minigrad.onnx_frontend.module import OnnxModule
from scripts.model_zoo import Case, Feeds, create_all_cases

GRADIENT_TOLERANCE = 1e-4
MAX_LOAD_SECONDS = 2.0

Runner = Callable[[Feeds], Feeds]


class GradientComparison(NamedTuple):
    error: float
    compared_count: int
    weight_count: int


def create_onnxruntime_runner(path: Path, optimized: bool = False) -> Runner:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads()
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Without this its 8-bit matmuls saturate on some x86 processors.
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(names, feeds), strict=True))


def compute_output_errors(run: Runner, path: Path, all_feeds: list[Feeds]) -> list[float]:
    """For each set of inputs, return the maximum error against ONNX Runtime, relative to the largest output."""
    oracle, errors = create_onnxruntime_runner(path), []
    for feeds in all_feeds:
        actual = run(feeds)
        errors.append(max(compute_relative_error(actual[name], expected) for name, expected in oracle(feeds).items()))
    return errors


def compare_gradients(
    module: OnnxModule, original: nn.Module, feeds: Feeds, device: str | torch.device
) -> GradientComparison:
    """Compare in float64, for each weight of `original` that the file stores unchanged, unsqueezed or transposed.

    Weights are paired by value: exporters rename some, and keep the names of others that they change. The gradient of
    a weight that is stored twice is the sum over its copies. Each error is relative to that gradient's largest
    value, with a minimum divisor for gradients that are zero up to rounding, such as a key bias's.
    """
    module, original = copy.deepcopy(module).double(), original.to(device, torch.float64)
    for layer in original.modules():
        if isinstance(layer, nn.RNNBase):
            layer.train()  # cuDNN has no backward pass in eval mode
    inputs = [
        torch.tensor(x, device=device, dtype=torch.float64 if x.dtype.kind == "f" else None) for x in feeds.values()
    ]
    for model in (module, original):
        output = model(*inputs)
        output.backward(torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output))
    expected_gradients = [(weight, weight.grad) for weight in original.parameters() if weight.grad is not None]
    min_scale = 1e-4 * max(gradient.abs().max().item() for _, gradient in expected_gradients)
    errors = []
    for weight, gradient in expected_gradients:
        if copies := _find_gradients_of_copies(weight, module):
            errors.append((sum(copies) - gradient).abs().max() / gradient.abs().max().clamp(min=min_scale))
    return GradientComparison(torch.stack(errors).max().item(), len(errors), len(expected_gradients))


def _find_gradients_of_copies(weight: Tensor, module: OnnxModule) -> list[Tensor]:
    gradients = []
    for parameter in module.parameters():
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        if torch.equal(parameter.squeeze(), weight.squeeze()):
            gradients.append(gradient.reshape(weight.shape))
        elif parameter.ndim == 2 and torch.equal(parameter.T, weight):
            gradients.append(gradient.T)
    return gradients


def check_case(case: Case, path: Path, device: str) -> tuple[list[str], bool]:
    """Return the cells of one table row, and whether all are within their limits."""
    start = time.perf_counter()
    module = mg.load_onnx(path, device)
    seconds = time.perf_counter() - start
    errors = compute_output_errors(module.run, path, case.feeds)
    spread = max(compute_output_errors(create_onnxruntime_runner(path, optimized=True), path, case.feeds))
    cells = [f"{seconds:.2f}", ", ".join(f"{error:.1e}" for error in errors), f"{spread:.1e}", "", ""]
    passed = seconds <= MAX_LOAD_SECONDS and max(errors) <= case.tolerance
    if case.original is not None:
        gradients = compare_gradients(module, case.original(), case.feeds[0], device)
        cells[3:] = f"{gradients.error:.1e}", f"{gradients.compared_count} of {gradients.weight_count}"
        passed &= gradients.error <= GRADIENT_TOLERANCE
    return cells, passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the models' names")
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--folder",
        dest="export_directory",
        metavar="DIR",
        type=Path,
        default=Path(tempfile.gettempdir(), "minigrad-models"),
        help="the directory that caches the exports",
    )
    arguments = parser.parse_args()
    cases = {name: case for name, case in create_all_cases().items() if re.search(arguments.pattern, name)}
    if not cases:
        parser.error(f"no model matches {arguments.pattern!r}")
    arguments.export_directory.mkdir(parents=True, exist_ok=True)
    torch.backends.cudnn.allow_tf32 = False
    print("| Model | Load, s | Output error | ONNX Runtime's spread | Gradient error | Weights compared | Result |")
    print("|---" * 7 + "|")
    failure_count = 0
    for name, case in cases.items():
        path = arguments.export_directory / f"{name.replace(' ', '_')}.onnx"
        cells, passed = check_case(case, path if path.exists() else case.write(path), arguments.device)
        print(f"| {name} | {' | '.join(cells)} | {'ok' if passed else 'MISS'} |", flush=True)
        failure_count += not passed
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
