"""Rules about dtypes that several ops share."""

import torch
from torch import Tensor

HALF_DTYPES = (torch.float16, torch.bfloat16)
INDEX_DTYPES = (torch.int32, torch.int64)


def upcast(x: Tensor) -> Tensor:
    """Return `x` as float32 if it is a 16-bit float, and otherwise unchanged."""
    return x.float() if x.dtype in HALF_DTYPES else x
