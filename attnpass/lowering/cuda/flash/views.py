"""Tensors as the Triton kernels take them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

# Triton compiles anew when a number becomes 1 or a multiple of 16. A stride times 16 is always the second.
_STEADY = tl.constexpr(16)


class View(NamedTuple):
    """[batch, head, row, ...], whose last dimension is contiguous. A size of 1 broadcasts."""

    data: Any
    batch: Any
    head: Any
    row: Any


def view(tensor: Tensor | None, unit: int = 1) -> Any:
    """`unit` is the number of elements in which the strides are counted."""
    if tensor is None:
        return None
    shape, strides = tensor.shape, tensor.stride()
    return View(tensor, *(strides[d] // unit * _STEADY.value if shape[d] > 1 else 0 for d in range(3)))


@triton.jit
def offset(of: View, b: tl.tensor, h: tl.tensor, row: tl.tensor) -> tl.tensor:
    batch, head, rows = of.batch // _STEADY, of.head // _STEADY, of.row // _STEADY
    return batch.to(tl.int64) * b + head.to(tl.int64) * h + rows.to(tl.int64) * row


@triton.jit
def row_stride(of: View) -> tl.tensor:
    return of.row // _STEADY


@triton.jit
def at(of: View, b: tl.tensor, h: tl.tensor, row: tl.tensor) -> tl.tensor:
    return of.data + offset(of, b, h, row)


@triton.jit
def place(count: tl.tensor, heads: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's (batch entry, head, item). All share the first axis of the grid, as only that may be long."""
    plane = tl.program_id(0) // count
    return plane // heads, plane % heads, tl.program_id(0) % count
