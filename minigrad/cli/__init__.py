"""The `minigrad` command."""

import argparse
import platform
from collections.abc import Sequence
from importlib.metadata import distributions
from typing import Any, NoReturn

import torch

from minigrad.cli import bench_command, demo, onnx_commands

_DISTRIBUTIONS = ("minigrad-triton", "torch", "triton", "numpy", "onnx", "onnx-ir", "onnxruntime")


def describe_versions() -> str:
    """Return the versions of Python and the libraries, and the GPUs, one per line."""
    lines = [
        f"{name} {next((distribution.version for distribution in distributions(name=name)), 'not installed')}"
        for name in _DISTRIBUTIONS
    ]
    lines.append(f"Python {platform.python_version()} on {platform.platform()}")
    lines.append(f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda or 'not built'}")
    for index in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(index)
        lines.append(f"GPU {index}: {torch.cuda.get_device_name(index)}, compute capability {major}.{minor}")
    return "\n".join(lines if torch.cuda.device_count() else [*lines, "No GPU"])


class _PrintVersions(argparse.Action):
    """Unlike argparse's "version" action, this queries the GPUs only when the option is given."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        print(describe_versions())
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` (default: `sys.argv[1:]`), and return its exit code."""
    parser = argparse.ArgumentParser(prog="minigrad", description="Import ONNX models, run benchmarks, see a demo.")
    parser.add_argument("--version", action=_PrintVersions, nargs=0, help="print the versions for a bug report")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (onnx_commands, bench_command, demo):
        module.add_commands(subparsers)
    args = parser.parse_args(argv)
    return args.run(args)
