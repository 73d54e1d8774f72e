"""The operators that list a stream's live rows, and move rows into and out of a packed tensor."""

from typing import Any

import torch
from torch import Tensor

from attnpass import compat
from attnpass.graph import operators


def _list_rows(is_live: Tensor) -> tuple[Tensor, Tensor]:
    """The numbers of the live rows, and each row's place among them, or -1. Row 0 is always live, so none is empty."""
    is_live = is_live.flatten().clone()
    is_live[0] = True
    if is_live.is_cuda and torch.cuda.is_current_stream_capturing():  # where no size may depend on a value
        return torch.arange(len(is_live), device=is_live.device), torch.arange(len(is_live), device=is_live.device)
    return is_live.nonzero().flatten(), torch.where(is_live, is_live.cumsum(0) - 1, -1)


def _fake_list_rows(is_live: Tensor) -> tuple[Tensor, Tensor]:
    rows, places = (is_live.new_empty(size, dtype=torch.int64) for size in (compat.new_size(is_live), is_live.numel()))
    return rows, places


class _TakeRows(torch.autograd.Function):
    """No row is taken twice, so the gradient is a gather too. Autograd's own would add up a scatter, which is slow."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        ctx.save_for_backward(sources, targets)
        exists = (sources >= 0).view(-1, *[1] * (tensor.dim() - 1))
        return tensor.index_select(0, sources.clamp_min(0)).masked_fill(~exists, 0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        sources, targets = ctx.saved_tensors
        return _TakeRows.apply(gradient, targets, sources), None, None


list_rows = operators.opaque("list_rows(Tensor is_live) -> (Tensor, Tensor)", _list_rows, _fake_list_rows, True)
# Row i of the result is row sources[i], or zeros for -1. `targets` says the same from the other side.
take_rows = operators.composite(
    "take_rows(Tensor tensor, Tensor sources, Tensor targets) -> Tensor", lambda *x: _TakeRows.apply(*x)
)
