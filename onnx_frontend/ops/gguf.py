"""DequantizePacked, for GGUF's formats with blocks of 32 values."""

import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

import minigrad as mg
from minigrad.onnx_frontend.host import Context, Host
from minigrad.onnx_frontend.registry import Frozen, Ints, op

BLOCK_SIZE = 32
Format = Literal[
    "gguf:q4_0", "gguf:q4_1", "gguf:q5_0", "gguf:q5_1", "gguf:q8_0", "gguf:q8_1", "gguf:iq4_nl", "gguf:mxfp4"
]

# Lookup tables from 4-bit code to value, for the two non-linear formats.
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def unpack_bits(packed: Tensor, bits: int) -> Tensor:
    """Unpack each byte of the last axis into `8 // bits` fields, least significant first."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)
    return ((packed.unsqueeze(-1) >> shifts) & (2**bits - 1)).flatten(-2)


def _read_float16(blocks: Tensor, byte_offset: int) -> Tensor:
    """Return the float16 at `byte_offset` of each block as float32, of shape [blocks, 1]."""
    return (
        blocks[:, byte_offset : byte_offset + 2]
        .clone(memory_format=torch.contiguous_format)
        .view(torch.float16)
        .float()
    )


def _read_4bit_codes(blocks: Tensor) -> Tensor:
    """The last 16 bytes of a block hold codes 0 to 15 in their low nibbles and 16 to 31 in their high nibbles."""
    return torch.cat([blocks[:, -16:] & 15, blocks[:, -16:] >> 4], 1).int()


def _read_5bit_codes(blocks: Tensor) -> Tensor:
    return _read_4bit_codes(blocks) + 16 * unpack_bits(blocks[:, -20:-16], 1)


def _decode_q8(blocks: Tensor, ctx: Context) -> Tensor:
    return _read_float16(blocks, 0) * blocks[:, -BLOCK_SIZE:].view(torch.int8)


def _look_up_levels(blocks: Tensor, levels: tuple[int, ...], ctx: Context) -> Tensor:
    return mg.gather_rows(ctx.upload(Host(levels, (16,), torch.int32)), _read_4bit_codes(blocks))


def _decode_mxfp4(blocks: Tensor, ctx: Context) -> Tensor:
    return (torch.exp2(blocks[:, :1].double() - 128) * _look_up_levels(blocks, _FP4_LEVELS, ctx)).float()


# For each format: the bytes per block, and a function that decodes [blocks, bytes] to [blocks, BLOCK_SIZE].
_FORMATS: dict[str, tuple[int, Callable[[Tensor, Context], Tensor]]] = {
    "gguf:q4_0": (18, lambda blocks, ctx: _read_float16(blocks, 0) * (_read_4bit_codes(blocks) - 8)),
    "gguf:q4_1": (
        20,
        lambda blocks, ctx: _read_float16(blocks, 0) * _read_4bit_codes(blocks) + _read_float16(blocks, 2),
    ),
    "gguf:q5_0": (22, lambda blocks, ctx: _read_float16(blocks, 0) * (_read_5bit_codes(blocks) - 16)),
    "gguf:q5_1": (
        24,
        lambda blocks, ctx: _read_float16(blocks, 0) * _read_5bit_codes(blocks) + _read_float16(blocks, 2),
    ),
    "gguf:q8_0": (34, _decode_q8),
    "gguf:q8_1": (36, _decode_q8),
    "gguf:iq4_nl": (18, lambda blocks, ctx: _read_float16(blocks, 0) * _look_up_levels(blocks, _IQ4_LEVELS, ctx)),
    "gguf:mxfp4": (17, _decode_mxfp4),
}


@op("DequantizePacked", since=29)
def dequantize_packed(
    x: Frozen, *, format: Format, output_dtype: torch.dtype = torch.float32, shape: Ints, ctx: Context
) -> Tensor:
    (block_bytes, decode), block_count = _FORMATS[format], math.prod(shape) // BLOCK_SIZE
    if not shape or shape[-1] % BLOCK_SIZE or x.shape != (block_count * block_bytes,):
        raise ValueError(f"bytes of shape {list(x.shape)} are not a tensor of shape {list(shape)} in {format}")
    return decode(x.reshape(block_count, block_bytes), ctx).reshape(list(shape)).to(ctx.dtype(output_dtype))
