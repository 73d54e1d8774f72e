"""What gpu_flash's code is compiled for. A mask is never part of it."""

import enum
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from attnpass.lowering.planned import Flag

# A plan has a list for each BLOCK of tokens, which names the CELLs of the other side. A kernel's tiles divide both.
BLOCK, CELL = 128, 64
HEADER = 4  # numbers at the head of a list
WORD = 32  # keys whose visibility to one query is one integer
STEP = 8  # head sizes and strides are multiples of this, so that loads are 16 bytes wide
FEW_QUERIES = 32


class Bias(enum.IntEnum):
    NONE = 0
    BY_KEY = 1
    BY_DISTANCE = 2
    DENSE = 3

    @classmethod
    def of(cls, rows: object, by_distance: bool) -> "Bias":
        return cls.BY_DISTANCE if by_distance else cls.BY_KEY if rows == 1 else cls.DENSE


@dataclass(frozen=True)
class Variant:
    dtype: torch.dtype
    key_size: int
    value_size: int
    flags: int = 0
    bias: int = 0
    bias_dtype: torch.dtype | None = None
    fills: bool = False  # hidden keys have a finite score
    caps: bool = False
    has_sinks: bool = False
    drops: bool = False

    @classmethod
    def of(
        cls,
        query: Tensor,
        value: Tensor,
        bias: Tensor | None,
        has_sinks: bool,
        softcap: float,
        fill: float,
        drops: bool,
        flags: int,
    ) -> "Variant":
        kind = Bias.NONE if bias is None else Bias.of(bias.size(2), bool(flags & Flag.BIAS_BY_DISTANCE))
        sizes = round_up(query.size(3), STEP), round_up(value.size(3), STEP)
        features = fill != -math.inf, bool(softcap), has_sinks, drops
        return cls(query.dtype, *sizes, flags & IN_CODE, int(kind), None if bias is None else bias.dtype, *features)

    @property
    def row_bytes(self) -> int:
        return width(max(self.key_size, self.value_size)) * self.dtype.itemsize


IN_CODE = int(~(Flag.TOKEN_MAJOR | Flag.MERGED_STATISTICS | Flag.MAY_BE_FULL))


class Tiling(NamedTuple):
    own: int  # the tokens whose results one program holds
    other: int  # the tokens that it visits in a step
    warps: int
    stages: int


def round_up(count: int, step: int) -> int:
    return (count + step - 1) // step * step


def width(size: int) -> int:
    """Triton's tiles are powers of two, and its products take no fewer than 16 features."""
    return max(16, 1 << (size - 1).bit_length())


def candidates(variant: Variant) -> tuple[list[Tiling], list[Tiling], list[Tiling]]:
    """For the forward pass, Q's gradient, and those of K and V. The first of each is the default; the last is small.

    In the common variants the default spills no registers on any GPU. The next may, and may still be faster.
    """
    if variant.dtype == torch.float32:
        small = [Tiling(32, 32, 8, 1)]
        return ([Tiling(64, 32, 8, 2), *small] if variant.row_bytes <= 512 else small), small, small
    if variant.row_bytes > 256:
        small = [Tiling(32, 32, 4, 1)]
        return [Tiling(64, 32, 8, 2), *small], [Tiling(64, 32, 8, 1), *small], [Tiling(32, 32, 8, 1)]
    stages = 2 if variant.bias >= Bias.BY_DISTANCE else 3
    wide, narrow, least = Tiling(128, 64, 8, stages), Tiling(128, 32, 8, stages), Tiling(64, 32, 4, 2)
    if variant.row_bytes == 256:
        return [narrow, wide, least], [narrow, wide, least], [Tiling(64, 32, 8, stages), narrow, least]
    return [wide, Tiling(64, 64, 4, stages), least], [narrow, wide, least], [narrow, wide, least]


def for_few_queries(variant: Variant) -> Tiling:
    return Tiling(32, 64, 4, 2) if variant.row_bytes <= 256 else Tiling(32, 32, 8, 1)
