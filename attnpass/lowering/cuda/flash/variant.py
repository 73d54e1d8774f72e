"""What gpu_flash's code is compiled for. A mask is never part of it."""

import enum
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from attnpass.lowering.planned import Flag

CELL = 64  # a plan has a list for each CELL of tokens, which names those of the other side. A kernel's tiles divide it.
HEADER = 3  # numbers at the head of a list
WORD = 32  # keys whose visibility to one query is one integer
STEP = 8  # head sizes and strides are multiples of this, so that loads are 16 bytes wide
MAX_SHARES = 64  # programs among which the keys of a few queries are shared out


class Work(enum.IntFlag):
    """What a cell's scores need. An entry of a list is the cell's first token plus these."""

    RANGES = 1
    IDS = 2
    BITS = 4
    BIAS = 8


class Bias(enum.IntEnum):
    NONE = 0
    BY_KEY = 1
    BY_DISTANCE = 2
    DENSE = 3

    @classmethod
    def of(cls, has_one_row: bool, by_distance: bool) -> "Bias":
        return cls.BY_DISTANCE if by_distance else cls.BY_KEY if has_one_row else cls.DENSE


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
        dtype: torch.dtype,
        key_size: int,
        value_size: int,
        bias: tuple[torch.dtype | None, bool] | None,
        has_sinks: bool,
        softcap: float,
        fill: float,
        drops: bool,
        flags: int,
    ) -> "Variant":
        """`bias` is its dtype, and whether it has a single row."""
        kind = Bias.NONE if bias is None else Bias.of(bias[1], bool(flags & Flag.BIAS_BY_DISTANCE))
        sizes = round_up(key_size, STEP), round_up(value_size, STEP)
        features = fill != -math.inf, bool(softcap), has_sinks, drops
        return cls(dtype, *sizes, flags & IN_CODE, int(kind), None if bias is None else bias[0], *features)

    @property
    def row_bytes(self) -> int:
        return max(self.widths) * self.dtype.itemsize

    @property
    def widths(self) -> tuple[int, int]:
        """Of the tiles of K and V: powers of two, and no fewer features than Triton's products take.

        Rows under 128 bytes lie otherwise in shared memory. Given two such layouts, ptxas 12 leaves an address unset.
        """
        least = 32 if self.flags & Flag.TF32 else 16
        key, value = (max(least, 1 << (size - 1).bit_length()) for size in (self.key_size, self.value_size))
        return (key, value) if key == value else (max(key, 64), max(value, 64))


IN_CODE = int(~(Flag.TOKEN_MAJOR | Flag.MERGED_STATISTICS | Flag.MAY_BE_FULL))


class Tiling(NamedTuple):
    own: int  # the tokens whose results one program holds
    other: int  # the tokens that it visits in a step
    warps: int
    stages: int
    registers: int = 255  # of a thread. With fewer, more programs share a multiprocessor.

    @property
    def settings(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}


def round_up(count: int, step: int) -> int:
    return (count + step - 1) // step * step


def candidates(variant: Variant) -> tuple[list[Tiling], list[Tiling], list[Tiling]]:
    """For the forward pass, Q's gradient, and those of K and V.

    The first of each was the fastest on an H100, and the last is small.
    """
    if variant.row_bytes > 512:
        return ([Tiling(32, 32, 8, 1)],) * 3
    small, flat = Tiling(32, 32, 4, 1), Tiling(64, 32, 4, 2)
    if variant.row_bytes == 512:
        flat = flat._replace(stages=1) if variant.dtype == torch.float32 else flat
        return [flat, small], [flat, small], [flat if variant.dtype == torch.float32 else Tiling(32, 32, 4, 2), small]
    square = Tiling(64, 64, 4, 2)
    if variant.dtype == torch.float32:
        return [square, small], [square, small], [flat, small]
    deep, deep_flat = square._replace(stages=3), flat._replace(stages=3)
    if variant.row_bytes == 256:
        ahead = [square, deep_flat] if variant.bias >= Bias.BY_DISTANCE else [deep, square]
        return [*ahead, flat], [deep_flat, square, flat], [deep_flat, flat]
    lean = deep._replace(registers=168)
    return [lean, deep, flat], [deep, lean, flat] if variant.bias else [lean, deep, flat], [deep, deep_flat, flat]
