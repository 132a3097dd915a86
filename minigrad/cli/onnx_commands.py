"""`minigrad import` and `minigrad run`."""

import argparse
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from minigrad.cli.array_files import check_output_path, read_inputs, write_outputs
from minigrad.cli.comparison import compare_outputs, disable_tf32, generate_inputs
from minigrad.cli.profiling import profile_module
from minigrad.onnx_frontend.errors import escape_unprintable
from minigrad.onnx_frontend.inputs import format_shape
from minigrad.onnx_frontend.loading import load_onnx

_DTYPES = ("float16", "bfloat16", "float32")


def add_commands(subparsers: Any) -> None:
    _add_import_command(subparsers)
    _add_run_command(subparsers)


def _add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL.onnx")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")


def _add_import_command(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "import",
        help="load an ONNX model, describe it and check its outputs",
        description="Load an ONNX model, describe it, and compare its outputs on seeded random inputs with those of "
        "the CPU reference and, if it is installed, of ONNX Runtime.",
    )
    _add_model_arguments(parser)
    parser.add_argument(
        "--dim",
        action="append",
        default=[],
        type=_parse_dimension,
        metavar="NAME=SIZE",
        help="the size of a named input dimension (default: 2 for a first axis, 16 for others)",
    )
    parser.add_argument("--no-compare", action="store_true", help="do not check the outputs")
    parser.add_argument("--profile", action="store_true", help="time a call, and each kind of step in it")
    parser.add_argument("--dtype", choices=_DTYPES, help="the dtype to profile in (default: the file's)")
    parser.set_defaults(run=lambda args: _run_and_report_errors("import", _import_model, args))


def _add_run_command(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run an ONNX model on .npy or .npz files",
        description="Run an ONNX model on arrays from files, and print its outputs or write them to a file.",
    )
    _add_model_arguments(parser)
    inputs = parser.add_argument(
        "inputs",
        nargs="+",
        default=[],
        metavar="INPUT",
        help="NAME=FILE.npy, a FILE.npz of arrays named as the inputs, or a FILE.npy for the next input in order",
    )
    inputs.required = False  # With nargs="*", argparse would reject inputs that follow an option.
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="a .npz file, or a .npy for a single output")
    parser.set_defaults(run=lambda args: _run_and_report_errors("run", _run_model, args))


def _parse_dimension(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.isdecimal():
        raise argparse.ArgumentTypeError(f"expected NAME=SIZE, got {text!r}")
    return name, int(size)


def _run_and_report_errors(name: str, command: Callable[[argparse.Namespace], int], args: argparse.Namespace) -> int:
    """Run `command`. If it raises, print one line to stderr and return 1."""
    # onnx-ir's warnings about an invalid file would duplicate the error message.
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)
    try:
        return command(args)
    except (OSError, ValueError, TypeError, IndexError, ArithmeticError, MemoryError, RuntimeError) as error:
        message = ", ".join([str(error), *getattr(error, "__notes__", [])])
        print(f"minigrad {name}: {escape_unprintable(message)}", file=sys.stderr)
        return 1


def _select_device(name: str | None) -> torch.device:
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type != "cpu" and (device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count()):
        raise ValueError(f"no device {name!r} is available")
    return device


def _import_model(args: argparse.Namespace) -> int:
    if args.dtype and not args.profile:
        raise ValueError("--dtype applies only to --profile")
    device = _select_device(args.device)
    module = load_onnx(args.model, device)
    print(module.summary())
    if args.no_compare and not args.profile:
        return 0
    feeds = generate_inputs(module._program.inputs, dict(args.dim))
    shapes = [f"  {escape_unprintable(name)}: {format_shape(array.shape)}" for name, array in feeds.items()]
    all_match = True
    if not args.no_compare:
        print("Comparison, on seeded random inputs", *shapes, sep="\n")
        for line, matches in compare_outputs(module, args.model, feeds, device):
            print(f"  {line}")
            all_match &= matches
    if args.profile:
        lines = profile_module(module.to(dtype=args.dtype and getattr(torch, args.dtype)), feeds)
        print("Profile, without gradients", *shapes, *(f"  {line}" for line in lines), sep="\n")
    if not all_match:
        raise ValueError("the outputs differ")
    return 0


def _run_model(args: argparse.Namespace) -> int:
    module = load_onnx(args.model, _select_device(args.device))
    if args.output is not None:
        check_output_path(args.output, module.output_names)
    with disable_tf32():
        outputs = module.run(read_inputs(args.inputs, module.input_names))
    if args.output is not None:
        write_outputs(args.output, outputs)
    for name, array in outputs.items():
        print(f"{escape_unprintable(name)}: {array.dtype} {format_shape(array.shape)}")
        if args.output is None:
            print(np.array2string(array, threshold=100))
    return 0
