"""Starts gpu_flash's kernels."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnpass.lowering.cuda.flash import backward, forward
from attnpass.lowering.cuda.flash.plan import Plan, used_bits, with_room
from attnpass.lowering.cuda.flash.replay import launch
from attnpass.lowering.cuda.flash.scores import Call, Code
from attnpass.lowering.cuda.flash.variant import (
    CELL,
    MAX_SHARES,
    STEP,
    Bias,
    Tiling,
    Variant,
    round_up,
)
from attnpass.lowering.cuda.flash.views import view
from attnpass.lowering.planned import Flag, empty_heads, empty_rows, fill_from
from attnpass.masks.thresholds import UNBEATABLE

_CELLS_PER_SHARE = 8
_MAX_ROW_STRIDE = (1 << 31) // CELL  # offsets inside a tile have 32 bits


class _Kernel(NamedTuple):
    code: Code
    own: int
    settings: dict[str, int]


@functools.cache
def _kernels(tilings: tuple[int, ...], *facts: Any) -> tuple[Variant, list[_Kernel]]:
    """For the forward pass, and the two of backward."""
    variant = Variant.of(*facts)
    size = len(Tiling._fields)
    tiled = [Tiling(*tilings[x : x + size]) for x in range(0, len(tilings), size)]
    return variant, [_Kernel(Code.of(variant, x), x.own, x.settings) for x in tiled]


class Launch:
    """One call's arguments, as in the operators' schema."""

    def __init__(
        self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, sinks: Tensor | None, *rest: Any
    ) -> None:
        *plan, self._seed, tilings, self._scale, self._softcap, fill, self._dropout, self._flags = rest
        self._fill = fill_from(fill)
        self._plan, self._sinks, self._given = Plan(*plan), sinks, (query, key, value, bias)
        (_, heads, queries, size), (_, kv_heads, keys, value_size) = query.shape, value.shape
        bias_form = None if bias is None else (bias.dtype, bias.size(2) == 1)
        features = bias_form, sinks is not None, self._softcap, self._fill, self._seed is not None, self._flags
        self._variant, self._kernels = _kernels(tuple(tilings), query.dtype, size, value_size, *features)
        self._query, self._key, self._value = _aligned(query), _aligned(key), _aligned(value)
        self._bias, self._bias_unit = bias, 1
        if bias is not None and self._variant.bias == Bias.BY_DISTANCE:
            self._bias = bias.contiguous()
        elif bias is not None:
            self._bias, self._bias_unit = _aligned(bias.expand(-1, -1, -1, keys)), STEP
        self._sizes = queries, keys, heads, heads // kv_heads
        self._packed = heads // kv_heads if plan[0].size(1) == 1 else 1  # heads that share K, V and the lists

    def forward(self) -> tuple[Tensor, Tensor, Tensor]:
        dtype = torch.float32 if self._flags & Flag.WIDE_OUTPUT.value else None
        out = empty_heads(self._query, self._value.size(3), self._flags, dtype)
        row_max, row_log_sum = empty_rows(out), empty_rows(out)
        if out.numel():
            self._attend((view(out, STEP), view(row_max), view(row_log_sum)))
        return _trimmed(out, self._given[2].size(3), self._flags), row_max, row_log_sum

    def _attend(self, results: tuple[Any, ...]) -> None:
        query, (queries, keys, heads, _) = self._query, self._sizes
        is_few, batches, kernel = queries <= CELL, query.size(0), self._kernels[0]
        packed = self._packed if is_few else 1
        tiles = batches * heads // packed * -(-queries * packed // kernel.own)
        count = max(1, min(2 * _processors(query.device) // tiles, keys // (CELL * _CELLS_PER_SHARE), MAX_SHARES))
        shares = (results[1],) * 3  # of the same types, and not written
        if count > 1:
            new, rows = functools.partial(query.new_empty, dtype=torch.float32), (batches * count, heads, queries)
            shares = view(new(*rows, self._value.size(3)), STEP), view(new(rows)), view(new(rows))
        call = self._call(bounds_scores=not is_few)  # for few, a pass over K would cost as much as it could save
        _start(
            forward.attend, (tiles, count), kernel, call, view(self._plan.lists), shares, results, *self._sizes, packed
        )
        if count > 1:
            call = call._replace(key_norms=None)
            _start(forward.merge, (batches * heads * queries,), kernel, call, shares, results, *self._sizes, count)

    def backward(
        self, grad_out: Tensor, grad_lse: Tensor, out: Tensor, row_max: Tensor, row_log_sum: Tensor, wants_bias: bool
    ) -> tuple[Tensor, ...]:
        query, key, value, variant = self._query, self._key, self._value, self._variant
        (queries, keys, heads, _), batches = self._sizes, query.size(0)
        packs = batches, heads // self._packed, keys
        grads = [
            empty_heads(query, query.size(3), self._flags),
            *(x.new_empty(*packs, x.size(3)) for x in (key, value)),
        ]
        row_dot, grad_bias = empty_rows(query), query.new_empty(0, dtype=torch.float32)
        if wants_bias and self._bias is not None:
            grad_bias = row_dot.new_zeros(batches, heads, *self._bias.shape[2:])
        if query.numel() and keys:
            may_reopen = variant.fills or variant.bias or self._flags & Flag.EMPTY_IS_NAN.value
            reopened = query.new_zeros(key.shape[:2], dtype=torch.int32) if may_reopen else None
            statistics = row_dot.new_empty(batches, heads, 1, 3 * with_room(queries))
            saved = backward.Saved(view(_aligned(grad_out.to(query.dtype)), STEP), view(statistics, STEP), reopened)
            call, targets, (_, by_query, by_key) = self._call(), [view(x, STEP) for x in grads], self._kernels
            results = view(_aligned(out), STEP), view(row_max), view(row_log_sum)
            first = view(grad_lse), targets[0], view(grad_bias if wants_bias else None, self._bias_unit), view(row_dot)
            second = view(self._plan.key_lists), saved, *targets[1:], *self._sizes, self._packed
            grid = (batches * heads * round_up(queries, CELL) // by_query.own,)
            _start(
                backward.query_gradient,
                grid,
                by_query,
                call,
                view(self._plan.lists),
                saved,
                results,
                *first,
                *self._sizes,
            )
            _start(backward.key_gradients, (batches * packs[1] * -(-keys // by_key.own),), by_key, call, *second)
        else:
            grads, row_dot = [x.zero_() for x in grads], torch.neg(grad_lse)
        if packs[1] != key.size(1):
            grads[1:] = (x.unflatten(1, (key.size(1), -1)).sum(2) for x in grads[1:])
        if wants_bias and (bias := self._given[3]) is not None:
            grad_bias = grad_bias if variant.bias == Bias.BY_DISTANCE else grad_bias[..., :keys]
            grad_bias = grad_bias.sum_to_size(*grad_bias.shape[:3], bias.size(3)).contiguous()
        layouts = self._flags, 0, 0
        return *(_trimmed(grads[i], x.size(3), layouts[i]) for i, x in enumerate(self._given[:3])), grad_bias, row_dot

    def _call(self, bounds_scores: bool = True) -> Call:
        variant, plan, norms = self._variant, self._plan, None
        may_be_beaten = variant.bias or (self._fill > UNBEATABLE and self._flags & Flag.HIDDEN_ADDS_SCORE.value)
        if bounds_scores and may_be_beaten and not variant.caps and self._sizes[1]:
            norms = torch.linalg.vector_norm(self._key, dim=3, dtype=torch.float32).amax(2, keepdim=True)
        operands = view(self._query, STEP), view(self._key, STEP), view(self._value, STEP)
        mask = (
            view(plan.ranges, STEP),
            view(plan.query_ids, STEP),
            view(plan.key_ids, STEP),
            view(used_bits(plan.bits), STEP),
        )
        gain = 1 / (1 - self._dropout) if self._dropout < 1 else 0.0
        numbers = self._scale, self._softcap, self._fill, self._dropout, gain
        bias = view(self._bias, self._bias_unit)
        return Call(*operands, bias, view(self._sinks), self._seed, view(norms), *mask, *numbers)


def _start(function: Any, grid: tuple[int, ...], kernel: _Kernel, *arguments: Any) -> None:
    launch(function, grid, *arguments, kernel.code, **kernel.settings)


def _aligned(rows: Tensor) -> Tensor:
    """The tensor itself, unless its rows cannot be loaded 16 bytes at a time."""
    steps = [stride * (size > 1) for stride, size in zip(rows.stride()[:3], rows.shape, strict=False)]
    is_whole = not (rows.data_ptr() % 16 or any(x % STEP for x in (*steps, rows.size(3))))
    if is_whole and rows.stride(3) == 1 and steps[2] < _MAX_ROW_STRIDE:
        return rows
    distinct = rows[tuple(slice(None if step else 1) for step in steps)]  # what is broadcast stays so
    copy = distinct.new_zeros(*distinct.shape[:3], round_up(rows.size(3), STEP))
    copy[..., : rows.size(3)] = distinct
    return copy.expand(*rows.shape[:3], -1)


def _trimmed(rows: Tensor, size: int, flags: int) -> Tensor:
    return rows if rows.size(3) == size else empty_heads(rows, size, flags).copy_(rows[..., :size])


@functools.cache
def _processors(device: torch.device) -> int:
    """The interpreter shares work out as for a small GPU."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 16
