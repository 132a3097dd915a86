"""The .npy and .npz files of `minigrad run`."""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from minigrad.onnx_frontend.serialization.writer import open_atomic_file


def read_inputs(arguments: Sequence[str], names: Sequence[str]) -> dict[str, np.ndarray]:
    """Return the arrays in `arguments`, by the name of the model input in `names` that each is for.

    Each argument is `NAME=FILE.npy`, a `FILE.npz` of named arrays, or a `FILE.npy` for the next unassigned input.
    """
    named: list[tuple[str, np.ndarray]] = []
    unnamed = []
    for argument in arguments:
        name = max((name for name in names if argument.startswith(f"{name}=")), key=len, default=None)
        if name is None and "=" in argument and not Path(argument).exists():
            raise ValueError(f"unknown input {argument.partition('=')[0]!r}; the model's inputs are {list(names)}")
        content = _load_array_file(argument if name is None else argument[len(name) + 1 :])
        if isinstance(content, dict):
            if name is not None:
                raise ValueError(f"{argument!r}: a .npz file holds named arrays, so it takes no NAME= prefix")
            named += content.items()
        elif name is None:
            unnamed.append(content)
        else:
            named.append((name, content))
    feeds = {}
    for name, array in named:
        if name in feeds:
            raise ValueError(f"input {name!r} was given twice")
        feeds[name] = array
    unassigned_names = [name for name in names if name not in feeds]
    if len(unnamed) > len(unassigned_names):
        raise ValueError(f"got {len(feeds) + len(unnamed)} inputs, but the model's inputs are {list(names)}")
    return feeds | dict(zip(unassigned_names, unnamed, strict=False))


def _load_array_file(path: str) -> np.ndarray | dict[str, np.ndarray]:
    with open(path, "rb") as file:
        try:
            content = np.load(file, allow_pickle=False)
            return content if isinstance(content, np.ndarray) else dict(content)
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(f"{path!r} is not a complete .npy or .npz file of numbers") from error


def check_output_path(path: Path, names: Sequence[str]) -> None:
    if path.suffix not in (".npy", ".npz"):
        raise ValueError(f"the output file must end in .npy or .npz, got {str(path)!r}")
    if path.suffix == ".npy" and len(names) > 1:
        raise ValueError(f"a .npy file holds one array, but the model's outputs are {list(names)}; use .npz")


def write_outputs(path: Path, outputs: Mapping[str, np.ndarray]) -> None:
    """Write `outputs` atomically. NumPy's formats lack bfloat16, so it is converted to float32."""
    arrays = {name: x.astype(np.float32) if x.dtype.name == "bfloat16" else x for name, x in outputs.items()}
    with open_atomic_file(path) as file:
        if path.suffix == ".npy":
            np.save(file, next(iter(arrays.values())))
            return
        # `np.savez` takes the names as keywords, so it fails on an output called "file".
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
