"""The random input tensors of the benchmarked ops."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LAYOUTS = ("dense", "strided", "transposed", "misaligned")
MEAN_BAG_SIZE = 32


def draw_index(distribution: str, index_count: int, row_count: int, device: torch.device) -> Tensor:
    """Return `index_count` int64 indices in `[0, row_count)`.

    `distribution` is "uniform", "sorted", "equal" or "zipf". Zipf has exponent 1, and its ranks are permuted.
    """
    if distribution == "equal":
        return torch.full((index_count,), row_count // 2, device=device)
    if distribution == "zipf":
        cdf = torch.arange(1, row_count + 1, dtype=torch.float64, device=device).reciprocal().cumsum(0)
        ranks = torch.searchsorted(cdf, torch.rand(index_count, dtype=torch.float64, device=device) * cdf[-1])
        return torch.randperm(row_count, device=device)[ranks.clamp(max=row_count - 1)]
    index = torch.randint(0, row_count, (index_count,), device=device)
    return index.sort().values if distribution == "sorted" else index


@dataclass
class Inputs:
    """The tensors of one case, by role.

    Each is drawn from the global generator on first access, so the order of access determines the seeded values.
    Assign to a role to supply its tensor instead.
    """

    device: torch.device
    count: int  # of indices, or of rows for an op without an index
    width: int
    row_count: int = 0  # of `table`
    dtype: torch.dtype = torch.float32
    distribution: str = "uniform"  # see `draw_index`
    requires_grad: bool = False
    layout: str = "dense"  # one of `LAYOUTS`
    as_parameters: bool = False  # whether operands are `nn.Parameter`s
    upcast: bool = False  # whether floats are drawn in `dtype` and then converted to float64
    leaves: list[Tensor] = field(default_factory=list)  # the operands drawn so far that require grad

    def draw_values(self, *shape: int) -> Tensor:
        """Return a contiguous tensor of normal floats or small integers."""
        if not self.dtype.is_floating_point:
            return torch.randint(-3 if self.dtype.is_signed else 0, 2, shape, device=self.device).to(self.dtype)
        values = torch.randn(shape, dtype=self.dtype, device=self.device)
        return values.double() if self.upcast else values

    def draw_operand(self, *shape: int, differentiable: bool = True) -> Tensor:
        """Return a leaf tensor with strides according to `layout`."""
        x = self.draw_values(*shape)
        if self.layout == "strided":
            x = torch.stack([x, x], -1)[..., 0]
        elif self.layout == "transposed":
            x = x.movedim(0, -1).contiguous().movedim(-1, 0)
        elif self.layout == "misaligned":
            x = torch.cat([x.new_zeros(1), x.view(-1)])[1:].view(shape)
        requires_grad = self.requires_grad and differentiable
        leaf = nn.Parameter(x, requires_grad) if self.as_parameters else x.requires_grad_(requires_grad)
        if requires_grad:
            self.leaves.append(leaf)
        return leaf

    # Indexing ops

    @cached_property
    def table(self) -> Tensor:
        return self.draw_operand(self.row_count, self.width)

    @cached_property
    def index(self) -> Tensor:
        return draw_index(self.distribution, self.count, self.row_count, self.device)

    @cached_property
    def updates(self) -> Tensor:
        return self.draw_operand(self.count, self.width)

    @cached_property
    def element_index(self) -> Tensor:
        return draw_index(self.distribution, self.count * self.width, self.row_count, self.device).view(self.count, -1)

    @cached_property
    def nd_table(self) -> Tensor:
        return self.draw_operand(-(-self.row_count // 8), 8, self.width)

    @cached_property
    def index_tuples(self) -> Tensor:
        """`index` as coordinates in the first two dimensions of `nd_table`."""
        return torch.stack([self.index // 8, self.index % 8], 1)

    @cached_property
    def bag_offsets(self) -> Tensor:
        starts = torch.randint(self.count, (self.count // MEAN_BAG_SIZE,), device=self.device)
        return F.pad(starts.sort().values, (1, 0))

    # Graphs: `count` edges between the rows of `table`

    @cached_property
    def source_index(self) -> Tensor:
        return draw_index("uniform", self.count, self.row_count, self.device)

    @cached_property
    def destination_index(self) -> Tensor:
        return draw_index(self.distribution, self.count, self.row_count, self.device)

    @cached_property
    def edge_weight(self) -> Tensor:
        return self.draw_operand(self.count)

    # Elementwise ops, slices and fused functions

    @cached_property
    def x(self) -> Tensor:
        return self.draw_operand(self.count, self.width)

    @cached_property
    def y(self) -> Tensor:
        return self.draw_operand(self.count, self.width)

    @cached_property
    def row(self) -> Tensor:
        return self.draw_operand(self.width)

    @cached_property
    def bias(self) -> Tensor:
        return self.draw_operand(self.width)

    @cached_property
    def column(self) -> Tensor:
        return self.draw_operand(self.count, 1)

    @cached_property
    def mask(self) -> Tensor:
        return self.draw_values(self.count, self.width) > 0

    @cached_property
    def scores(self) -> list[Tensor]:
        return [self.draw_operand(self.count, self.width, differentiable=False) for _ in range(2)]

    @cached_property
    def probability_ratio(self) -> Tensor:
        return (self.draw_values(self.count, self.width) * 0.2).exp().requires_grad_(self.requires_grad)
