"""The error for code that cannot be fused."""

import os
import traceback
from typing import NoReturn

import torch

LIBRARY_DIRECTORIES = (os.path.dirname(os.path.dirname(__file__)) + os.sep, os.path.dirname(torch.__file__) + os.sep)


class FusionError(NotImplementedError):
    """A function given to `fuse` or `sapply` uses an op or a Python construct that cannot be fused.

    The message quotes the source line and suggests a replacement.
    """


def raise_unsupported(description: str, advice: str) -> NoReturn:
    """Raise FusionError for `description`, quoting the innermost frame outside minigrad and PyTorch."""
    frames = traceback.extract_stack()
    frame = next((frame for frame in reversed(frames) if not frame.filename.startswith(LIBRARY_DIRECTORIES)), frames[0])
    location = f'  File "{frame.filename}", line {frame.lineno}\n    {frame.line}'
    raise FusionError(f"cannot fuse {description}\n{location}\n{advice}")
