"""Grouping: sort an index by row, so that the indices of each row form one contiguous segment.

The result, called `groups`, is one byte buffer. It holds the sorted entries (see `sort.py`), then the *occupancy map*:
one byte per row, 1 if the row occurs in the index. Every algorithm first sorts blocks in registers, and the number of
indices selects what follows:

- One block is already the result: one launch, and a second if the occupancy map is needed.
- Up to MAX_MERGED_BLOCKS blocks are merged by binary search: two launches.
- Longer indices are radix sorted on the significant bits of the key: one launch, and three per MAX_DIGIT_BITS bits.
"""

from typing import Any, NamedTuple

import torch
import triton.language as tl

from minigrad.kernels.runtime.address import INDEX_RULES
from minigrad.kernels.runtime.iteration import IndexLayout, StridedLayout, format_index_error
from minigrad.kernels.runtime.launch import Launch, Pointer, cdiv, select_offset_dtype
from minigrad.kernels.segment import radix_sort, sort


class SortConfig(NamedTuple):
    """The block sort for up to `max_index_count` indices: `num_warps` warps sort 2**block_bits entries."""

    max_index_count: int
    block_bits: int
    num_warps: int


# Small blocks have the lowest latency. Large blocks give a radix pass longer contiguous writes.
MERGE_CONFIGS = (
    SortConfig(2**6, 6, 1),
    SortConfig(2**9, 9, 8),
    SortConfig(2**10, 10, 8),
    SortConfig(2**13, 9, 8),
    SortConfig(2**14, 10, 8),
    SortConfig(2**15, 11, 16),
    SortConfig(2**16, 12, 16),
)
RADIX_CONFIGS = (SortConfig(2**18, 10, 4), SortConfig(2**20 - 1, 11, 8), SortConfig(2**63, 12, 8))
MAX_MERGED_BLOCKS = 16
MAX_DIGIT_BITS = 11
MAX_READERS = 2048
READ_TILE_SIZE = 512
MOVE_TILE_SIZE = 512
MERGE_TILE_SIZE = 16
SCAN_PROGRAM_COUNT = 128

_ENTRY_POINTER, _BYTE_POINTER, _INT16_POINTER = Pointer(torch.int64), Pointer(torch.uint8), Pointer(torch.int16)


class IndexKeys(NamedTuple):
    """How a kernel turns each position of an index tensor into a key, a row number in `range(row_count)`."""

    op_name: str
    index_count: int
    row_count: int
    key_layout: StridedLayout  # maps a position to the first key of its batch, and to its offset in the index tensor
    index_layout: IndexLayout
    index_dtype: torch.dtype
    index_extent: int

    def build_arguments(self) -> dict[str, Any]:
        """Return the `Launch` arguments that every kernel that reads the index has, in order."""
        return {
            "index_count": self.index_count,
            "key_layout": self.key_layout,
            "index_layout": self.index_layout,
            "WRAP_NEGATIVE": INDEX_RULES[self.op_name].wrap_negative,
            "ERROR_MESSAGE": format_index_error(self.op_name),
            "OFFSET_DTYPE": select_offset_dtype(self.index_count, self.row_count, self.index_extent),
        }


class Prefill(NamedTuple):
    """Initialize a scatter's whole output, as a copy of the base or as zeros. No occupancy map is then needed."""

    byte_count: int
    copies_base: bool


def align_workspace_size(byte_count: int) -> int:
    """Round up the size of a workspace region, so that the next region is 256-byte aligned."""
    return cdiv(byte_count, 256) * 256


def compute_key_shift(index_count: int, row_count: int) -> int:
    """Return the bit offset of the key in an entry: 32 if possible, since unpacking then takes no instruction.

    Raises:
        ValueError: If a key and a position together need more than 63 bits.
    """
    if index_count <= 2**31 and row_count < 2**31:
        return 32
    if index_count.bit_length() + row_count.bit_length() > 63:
        raise ValueError(
            f"{index_count} indices into {row_count} rows are too many: the bit lengths of the index count and the "
            "row count must sum to at most 63"
        )
    return index_count.bit_length()


def compute_thread_bits(num_warps: int) -> int:
    """Return log2 of the number of threads in `num_warps` warps of 32."""
    return (32 * num_warps).bit_length() - 1


class Grouping:
    """The launches that group an index of one shape, strides and dtype.

    Args:
        keys: The index to group.
        device: The device of the index.
        prefill: If given, the first launch initializes a scatter's output, and no occupancy map is written.

    Attributes:
        groups_bytes: The size of the result.
        scratch_bytes: The size of the scratch buffer that a call needs.
        occupancy_offset: The byte offset of the occupancy map in the result.
    """

    def __init__(self, keys: IndexKeys, device: torch.device, prefill: Prefill | None = None) -> None:
        self._keys, self._device, self._prefill = keys, device, prefill
        self._key_shift = compute_key_shift(keys.index_count, keys.row_count)
        self._key_bits = max(keys.row_count - 1, 1).bit_length()
        self._occupancy_pointer = None if prefill else _BYTE_POINTER
        self._merge: Launch | None = None
        self._radix_passes: list[tuple[Launch, Launch, Launch]] = []
        config = next(config for config in MERGE_CONFIGS + RADIX_CONFIGS if keys.index_count <= config.max_index_count)
        block_count = cdiv(keys.index_count, 1 << config.block_bits)
        self.scratch_bytes = 8 * (block_count << config.block_bits)
        self.occupancy_offset = align_workspace_size(8 * keys.index_count)
        occupancy_end = self.occupancy_offset + align_workspace_size(keys.row_count)
        self.groups_bytes = self.scratch_bytes if prefill else occupancy_end
        build_sort = self._build_merge_sort if config in MERGE_CONFIGS else self._build_radix_sort
        build_sort(block_count, config.block_bits, config.num_warps)

    def _build_read_launch(
        self, kernel: Any, program_count: int, num_warps: int, kernel_arguments: list[Any], **constants: Any
    ) -> Launch:
        """Build the first launch: `program_count` programs read the index, and further programs run the fill.

        `kernel_arguments` are the arguments between `fill_source_ptr` and `fill_byte_count`, in order.
        """
        fill = self._prefill or Prefill(self._keys.row_count, copies_base=False)  # or zero the occupancy map
        fill_block_bytes, fill_pointer = 32 * num_warps * 128, Pointer(torch.uint8, 16)
        pointers = [Pointer(torch.int32), Pointer(self._keys.index_dtype), _ENTRY_POINTER]
        pointers_and_arguments = [
            *pointers,
            fill_pointer,
            fill_pointer if fill.copies_base else None,
            *kernel_arguments,
        ]
        return Launch(
            kernel,
            program_count + cdiv(fill.byte_count, fill_block_bytes),
            self._device,
            num_warps,
            **dict(zip(kernel.arg_names, pointers_and_arguments, strict=False)),
            fill_byte_count=fill.byte_count,
            **self._keys.build_arguments(),
            KEY_SHIFT=self._key_shift,
            FILL_BLOCK_BYTES=fill_block_bytes,
            **constants,
        )

    def _build_merge_sort(self, block_count: int, block_bits: int, num_warps: int) -> None:
        self._read = self._build_read_launch(
            sort.sort_kernel,
            block_count,
            num_warps,
            [self._key_bits],
            SORT_DTYPE=tl.int32 if self._key_bits + block_bits < 32 else tl.int64,
            BLOCK_BITS=block_bits,
            THREAD_BITS=compute_thread_bits(num_warps),
        )
        if block_count > 1 or self._occupancy_pointer:
            self._merge = Launch(
                sort.merge_kernel,
                cdiv(self._keys.index_count, MERGE_TILE_SIZE),
                self._device,
                blocks_ptr=_ENTRY_POINTER,
                entries_ptr=_ENTRY_POINTER,
                occupancy_ptr=self._occupancy_pointer,
                index_count=self._keys.index_count,
                KEY_SHIFT=self._key_shift,
                BLOCK_BITS=block_bits,
                MAX_BLOCKS=MAX_MERGED_BLOCKS,
                TILE_SIZE=MERGE_TILE_SIZE,
            )

    def _build_radix_sort(self, block_count: int, block_bits: int, num_warps: int) -> None:
        index_count, device = self._keys.index_count, self._device
        pass_count = cdiv(self._key_bits, MAX_DIGIT_BITS)
        digit_bits = cdiv(self._key_bits, pass_count)
        bin_count, reader_count = 1 << digit_bits, min(cdiv(index_count, READ_TILE_SIZE), MAX_READERS)
        displacement_count = (block_count + 1) * bin_count
        fits_int32 = select_offset_dtype(index_count, displacement_count) is tl.int32
        displacement_pointer = Pointer(torch.int32 if fits_int32 else torch.int64)
        # The scratch buffer holds the sorted blocks, then these regions.
        self._scratch_offsets = []
        for byte_count in (
            2 * (block_count << block_bits),  # digits
            2 * block_count * bin_count,  # bin starts
            displacement_pointer.dtype.itemsize * displacement_count,
            MAX_READERS + 1,  # unsorted flags
        ):
            self._scratch_offsets.append(self.scratch_bytes)
            self.scratch_bytes += align_workspace_size(byte_count)
        self._read = self._build_read_launch(
            radix_sort.radix_read_kernel, reader_count, 4, [_BYTE_POINTER, reader_count], TILE_SIZE=READ_TILE_SIZE
        )
        tile_bins = min(max(bin_count // SCAN_PROGRAM_COUNT, 2), 8)
        move_tile_size = min(MOVE_TILE_SIZE, 1 << block_bits)
        scan = Launch(
            radix_sort.radix_scan_kernel,
            bin_count // tile_bins,
            device,
            8,
            unsorted_ptr=_BYTE_POINTER,
            bin_starts_ptr=_INT16_POINTER,
            displacements_ptr=displacement_pointer,
            index_count=index_count,
            block_count=block_count,
            BLOCK_BITS=block_bits,
            BIN_COUNT=bin_count,
            TILE_BLOCKS=2048 // tile_bins,
            TILE_BINS=tile_bins,
        )
        for pass_index in range(pass_count):
            digit_shift = self._key_shift + pass_index * digit_bits
            sort_blocks = Launch(
                radix_sort.radix_sort_blocks_kernel,
                block_count,
                device,
                num_warps,
                unsorted_ptr=_BYTE_POINTER,
                entries_ptr=_ENTRY_POINTER,
                blocks_ptr=_ENTRY_POINTER,
                digits_ptr=_INT16_POINTER,
                bin_starts_ptr=_INT16_POINTER,
                index_count=index_count,
                reader_count=reader_count,
                digit_shift=digit_shift,
                digit_bits=digit_bits,
                MAX_READERS=MAX_READERS,
                BLOCK_BITS=block_bits,
                THREAD_BITS=compute_thread_bits(num_warps),
                BIN_COUNT=bin_count,
            )
            move = Launch(
                radix_sort.radix_move_kernel,
                cdiv(index_count, move_tile_size),
                device,
                unsorted_ptr=_BYTE_POINTER,
                blocks_ptr=_ENTRY_POINTER,
                displacements_ptr=displacement_pointer,
                entries_ptr=_ENTRY_POINTER,
                occupancy_ptr=self._occupancy_pointer if pass_index == pass_count - 1 else None,
                index_count=index_count,
                block_count=block_count,
                digit_shift=digit_shift,
                KEY_SHIFT=self._key_shift,
                BLOCK_BITS=block_bits,
                BIN_COUNT=bin_count,
                TILE_SIZE=move_tile_size,
            )
            self._radix_passes.append((sort_blocks, scan, move))

    def __call__(
        self, error_ptr: int, index_ptr: int, groups_ptr: int, scratch_ptr: int, output_ptr: int = 0, base_ptr: int = 0
    ) -> None:
        """Write the groups to `groups_ptr`. Only a prefill uses `output_ptr` and `base_ptr`."""
        occupancy_ptr = groups_ptr + self.occupancy_offset
        fill_target_ptr = output_ptr if self._prefill else occupancy_ptr
        if self._radix_passes:
            digits_ptr, bin_starts_ptr, displacements_ptr, unsorted_ptr = (
                scratch_ptr + offset for offset in self._scratch_offsets
            )
            self._read(error_ptr, index_ptr, groups_ptr, fill_target_ptr, base_ptr, unsorted_ptr)
            for sort_blocks, scan, move in self._radix_passes:
                sort_blocks(unsorted_ptr, groups_ptr, scratch_ptr, digits_ptr, bin_starts_ptr)
                scan(unsorted_ptr, bin_starts_ptr, displacements_ptr)
                move(unsorted_ptr, scratch_ptr, displacements_ptr, groups_ptr, occupancy_ptr)
        elif self._merge:
            self._read(error_ptr, index_ptr, scratch_ptr, fill_target_ptr, base_ptr)
            self._merge(scratch_ptr, groups_ptr, occupancy_ptr)
        else:
            self._read(error_ptr, index_ptr, groups_ptr, fill_target_ptr, base_ptr)
