"""Starts gpu_flash's kernels."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from attnpass.lowering.cuda.flash import backward, forward
from attnpass.lowering.cuda.flash.plan import Plan
from attnpass.lowering.cuda.flash.scores import Call, Code
from attnpass.lowering.cuda.flash.variant import CELL, FEW_QUERIES, STEP, Bias, Tiling, Variant, for_few_queries
from attnpass.lowering.cuda.flash.views import launch, view
from attnpass.lowering.planned import Flag, empty_heads, empty_rows, fill_from
from attnpass.masks.thresholds import UNBEATABLE

_CELLS_PER_SHARE, _MAX_SHARES = 4, 64
_code = functools.cache(Code.of)


class Launch:
    """One call's arguments, as in the operators' schema."""

    def __init__(
        self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, sinks: Tensor | None, *rest: Any
    ) -> None:
        *plan, self._seed, tilings, self._scale, self._softcap, fill, self._dropout, self._flags = rest
        self._fill = fill_from(fill)
        self._plan, self._sinks, self._given = Plan(*plan), sinks, (query, key, value, bias)
        self._tilings = [Tiling(*tilings[start : start + 4]) for start in range(0, len(tilings), 4)]
        features = sinks is not None, self._softcap, self._fill, self._seed is not None, self._flags
        self._variant = Variant.of(query, value, bias, *features)
        self._query, self._key, self._value = map(_aligned, (query, key, value))
        if bias is not None and self._variant.bias != Bias.BY_DISTANCE:
            bias = bias.expand(-1, -1, -1, key.size(2))
        self._bias = bias if bias is None or bias.stride(3) == 1 else bias.contiguous()
        self._sizes = query.size(2), key.size(2), query.size(1), query.size(1) // key.size(1)
        self._packed = self._sizes[3] if self._plan.lists.size(1) == 1 else 1  # heads that share K, V and the lists

    def forward(self) -> tuple[Tensor, Tensor, Tensor]:
        query, size = self._query, self._given[2].size(3)
        dtype = torch.float32 if self._flags & Flag.WIDE_OUTPUT else None
        out, statistics = (
            empty_heads(query, self._value.size(3), self._flags, dtype),
            (empty_rows(query), empty_rows(query)),
        )
        results = view(out, STEP), *map(view, statistics)
        if out.numel() and query.size(2) <= FEW_QUERIES:
            self._in_shares(results)
        elif out.numel():
            self._run(
                forward.attend, query, self._tilings[0], self._call(), view(self._plan.lists), results, *self._sizes
            )
        return _trimmed(out, size, self._flags), *statistics

    def _in_shares(self, results: tuple[Any, ...]) -> None:
        query, plan, tiling = self._query, self._plan, for_few_queries(self._variant)
        (batches, heads, queries, _), keys, packed = query.shape, self._key.size(2), self._packed
        tiles = batches * heads // packed * triton.cdiv(queries * packed, tiling.own)
        count = max(1, min(2 * _processors(query.device) // tiles, keys // (CELL * _CELLS_PER_SHARE), _MAX_SHARES))
        new = functools.partial(query.new_empty, dtype=torch.float32)
        rows = batches * count, heads, queries
        shares = view(new(*rows, self._value.size(3)), STEP), view(new(rows)), view(new(rows))
        call = self._call(bounds_scores=False)  # a pass over K would cost as much as it could save
        self._start(
            forward.attend_to_share, (tiles, count), tiling, call, view(plan.lists), shares, *self._sizes, packed
        )
        self._run(forward.merge, query, tiling, call, shares, results, *self._sizes, count)

    def backward(
        self, grad_out: Tensor, grad_lse: Tensor, out: Tensor, row_max: Tensor, row_log_sum: Tensor, wants_bias: bool
    ) -> tuple[Tensor, ...]:
        query, key, value, variant = self._query, self._key, self._value, self._variant
        packs = key.size(0), query.size(1) // self._packed, key.size(2)
        grads = [
            empty_heads(query, query.size(3), self._flags),
            *(x.new_empty(*packs, x.size(3)) for x in (key, value)),
        ]
        bias_shape = (*query.shape[:2], *self._bias.shape[2:]) if wants_bias and self._bias is not None else (0,)
        grad_bias, row_dot = query.new_zeros(bias_shape, dtype=torch.float32), empty_rows(query)
        if query.numel():
            may_reopen = variant.fills or variant.bias or self._flags & Flag.EMPTY_IS_NAN
            reopened = query.new_zeros(key.shape[:2], dtype=torch.int32) if may_reopen else None
            given = view(_aligned(grad_out.to(query.dtype)), STEP)
            call, saved = self._call(), backward.Saved(given, view(row_max), view(row_log_sum), view(row_dot), reopened)
            targets = [view(x, STEP) for x in grads]
            first = view(_aligned(out), STEP), view(grad_lse), targets[0], view(grad_bias if wants_bias else None)
            lists, key_lists = map(view, self._plan[:2])
            self._run(backward.query_gradient, query, self._tilings[1], call, lists, saved, *first, *self._sizes)
            second = *targets[1:], *self._sizes, self._packed
            self._run(backward.key_gradients, grads[1], self._tilings[2], call, key_lists, saved, *second)
        else:
            grads = [x.zero_() for x in grads]
        if packs[1] != key.size(1):
            grads[1:] = (x.unflatten(1, (key.size(1), -1)).sum(2) for x in grads[1:])
        if wants_bias and (bias := self._given[3]) is not None:
            grad_bias = grad_bias.sum_to_size(*bias_shape[:3], bias.size(3))
        layouts = self._flags, 0, 0
        return *(_trimmed(grads[i], x.size(3), layouts[i]) for i, x in enumerate(self._given[:3])), grad_bias, row_dot

    def _call(self, bounds_scores: bool = True) -> Call:
        variant, norms = self._variant, None
        may_be_beaten = variant.bias or (self._fill > UNBEATABLE and self._flags & Flag.HIDDEN_ADDS_SCORE)
        if bounds_scores and may_be_beaten and not variant.caps:
            norms = torch.linalg.vector_norm(self._key, dim=3, dtype=torch.float32).amax(2, keepdim=True)
        operands = view(self._query, STEP), view(self._key, STEP), view(self._value, STEP)
        mask = view(self._plan.marks), view(self._plan.key_ids), view(self._plan.bits)
        gain = 1 / (1 - self._dropout) if self._dropout < 1 else 0.0
        numbers = self._scale, self._softcap, self._fill, self._dropout, gain
        return Call(*operands, view(self._bias), view(self._sinks), self._seed, view(norms), *mask, *numbers)

    def _run(self, kernel: Any, owner: Tensor, tiling: Tiling, *arguments: Any) -> None:
        """One program for each tile of the owner's tokens."""
        count = owner.size(0) * owner.size(1) * triton.cdiv(owner.size(2), tiling.own)
        self._start(kernel, (count,), tiling, *arguments)

    def _start(self, kernel: Any, grid: tuple[int, ...], tiling: Tiling, *arguments: Any) -> None:
        code = _code(self._variant, tiling)
        with torch.cuda.device_of(self._query):
            launch(kernel, grid, *arguments, code, num_warps=tiling.warps, num_stages=tiling.stages)


def _aligned(rows: Tensor) -> Tensor:
    """The tensor itself, unless its rows cannot be loaded 16 bytes at a time."""
    if missing := -rows.size(3) % STEP:
        return F.pad(rows, (0, missing)).contiguous()
    strides = (stride for stride, size in zip(rows.stride()[:3], rows.shape, strict=False) if size > 1)
    if rows.stride(3) != 1 or rows.data_ptr() % 16 or any(stride % STEP for stride in strides):
        return rows.clone(memory_format=torch.contiguous_format)
    return rows


def _trimmed(rows: Tensor, size: int, flags: int) -> Tensor:
    return rows if rows.size(3) == size else empty_heads(rows, size, flags).copy_(rows[..., :size])


@functools.cache
def _processors(device: torch.device) -> int:
    """The interpreter shares work out as for a small GPU."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 16
