"""Attention slice by slice, forward and backward."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from attnpass import compat
from attnpass.lowering.planned import Flag, empty_heads, empty_rows
from attnpass.masks.thresholds import UNBEATABLE, UNDERFLOW
from attnpass.plans.rectangles import Rectangle, bias_on, kept
from attnpass.plans.slices import Span, spans

_MOST_SCORES = 1 << 24  # in one slice that has a mask or is computed unfused


@dataclass
class Problem:
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    sinks: Tensor | None
    plan: Tensor
    operands: Sequence[Tensor]
    code: Sequence[int]
    scale: float
    softcap: float
    fill: float
    flags: int
    wants_statistics: bool

    def __post_init__(self) -> None:
        if self.key.size(2) != self.value.size(2):
            raise RuntimeError(f"attnpass: K has {self.key.size(2)} tokens and V has {self.value.size(2)}.")

    def forward(self) -> tuple[Tensor, Tensor, Tensor]:
        out = empty_heads(self.query, self.value.size(3), self.flags)
        row_max, row_log_sum = empty_rows(self.query).zero_(), empty_rows(self.query).zero_()
        for where, span in self._slices():
            results = self._attend(where, span, *self._inputs(where))
            for whole, part in zip((out, row_max, row_log_sum), results, strict=False):
                whole[where.batches, :, where.rows] = part
        return out, row_max, row_log_sum

    def backward(self, grad_out: Tensor, grad_lse: Tensor, wanted: Sequence[bool]) -> list[Tensor]:
        """The wanted gradients among those of Q, K, V, the bias and the sinks."""
        wide = statistics_dtype(self.query)
        tensors = (self.query, self.key, self.value, self.bias, self.sinks)
        totals = [
            x.new_zeros(x.shape, dtype=wide) if x is not None and on else None
            for x, on in zip(tensors, wanted, strict=True)
        ]
        for where, span in self._slices():
            with compat.autograd_inside_op():
                pairs = zip(self._inputs(where), wanted, strict=True)
                inputs = [None if x is None else x.detach().requires_grad_(on) for x, on in pairs]
                results = self._attend(where, span, *inputs)
                given = [grad[where.batches, :, where.rows] for grad in (grad_out, grad_lse)]
                outputs = [pair for pair in zip(results[::2], given, strict=False) if pair[0].requires_grad]
                if outputs:
                    torch.autograd.backward([x for x, _ in outputs], [grad for _, grad in outputs])
            for total, x in zip(self._parts(where, *totals), inputs, strict=True):
                if total is not None and x is not None and x.grad is not None:
                    total += x.grad
        return [
            total.to(x.dtype) for total, x in zip(totals, tensors, strict=True) if total is not None and x is not None
        ]

    def _inputs(self, where: Rectangle) -> list[Tensor | None]:
        return self._parts(where, self.query, self.key, self.value, self.bias, self.sinks)

    def _parts(self, where: Rectangle, *tensors: Tensor | None) -> list[Tensor | None]:
        """Views of five tensors that are shaped like Q, K, V, the bias and the sinks."""
        everything = slice(None)
        rows, keys = Rectangle(where.batches, where.rows, everything), Rectangle(where.batches, where.keys, everything)
        bias = Rectangle(where.batches, everything, everything) if self.flags & Flag.BIAS_BY_DISTANCE else where
        return [
            None if x is None else part.of(x) for x, part in zip(tensors, (rows, keys, keys, bias, rows), strict=True)
        ]

    @functools.cached_property
    def _score_reach(self) -> float:
        """A bound on every |score|."""
        wide = statistics_dtype(self.query)
        query, key = (torch.linalg.vector_norm(x, dim=-1, dtype=wide).amax() for x in (self.query, self.key))
        reach = 1.01 * abs(self.scale) * float(query * key)
        return min(reach, self.softcap) if self.softcap else reach

    def _hidden_keys_count(self, span: Span) -> bool:
        """Whether a key outside the span may have weight."""
        fill = self.fill if self.code else -math.inf
        highest = max(span.highest_faint, fill + max(span.highest_bias, 0) if fill != -math.inf else fill)
        if highest == -math.inf:
            return bool(span.has_empty_row and self.flags & Flag.EMPTY_IS_NAN)
        if span.has_empty_row:
            return True
        underflow = 750 if self.query.dtype == torch.float64 else UNDERFLOW
        return not (highest < UNBEATABLE or highest + 2 * self._score_reach + underflow < span.lowest_bias)

    def _is_fusable(self, span: Span) -> bool:
        overwrites = self.code and not self.flags & Flag.HIDDEN_ADDS_SCORE
        rounds = self.flags & (Flag.BFLOAT16_SCORES | Flag.FLOAT16_SCORES)
        # SDPA's own empty rows, and their gradients, are right only for a site that was SDPA.
        as_eager = span.plain or not (overwrites or (span.has_empty_row and (rounds or self.flags & Flag.EMPTY_IS_NAN)))
        return bool(as_eager) and not (self.softcap or self.wants_statistics or self.sinks is not None)

    def _slices(self) -> Iterator[tuple[Rectangle, Span]]:
        queries, keys = self.query.size(2), self.key.size(2)
        for batches, rows, span in spans(self.plan, queries):
            if self._hidden_keys_count(span):
                span = Span(0, keys, False, True, 0, 0, 0)
            first, last = (int(span.first), int(span.last)) if span.first < span.last else (0, 1)
            per_row = len(self.query[batches]) * self.query.size(1) * (last - first)
            step = queries if span.plain and self._is_fusable(span) else max(_MOST_SCORES // per_row, 16)
            for start in range(rows.start, rows.stop, step):
                yield Rectangle(batches, slice(start, min(start + step, rows.stop)), slice(first, last)), span

    def _attend(self, where: Rectangle, span: Span, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        query, key, value, bias, sinks = inputs
        assert query is not None and key is not None and value is not None
        keep = None if span.plain else kept(self.code, self.operands, where)
        if bias is not None and span.plain and not bias.requires_grad:
            bias = None
        if bias is not None and self.flags & Flag.BIAS_BY_DISTANCE:
            bias = bias_on(bias, True, self.key.size(2), Rectangle(slice(None), where.rows, where.keys))
        if not self._is_fusable(span) or self._would_round(bias, keep):
            return self._unfused(query, key, value, keep, bias, sinks)
        mask = keep
        if bias is not None or (keep is not None and self.fill != -math.inf):
            mask = self._masked(query.new_zeros((), dtype=statistics_dtype(query)), keep, bias)
            mask = mask if query.device.type == "cpu" else mask.to(query.dtype)
        if self.flags & Flag.CONTIGUOUS_OPERANDS:
            query, key, value = (x.contiguous() for x in (query, key, value))
        grouped = key.size(1) != query.size(1)
        return (F.scaled_dot_product_attention(query, key, value, mask, scale=self.scale, enable_gqa=grouped),)

    def _would_round(self, bias: Tensor | None, keep: Tensor | None) -> bool:
        """Off the CPU, SDPA takes its mask only in the dtype of Q."""
        dtype = self.query.dtype
        loses_fill = keep is not None and -math.inf < self.fill < torch.finfo(dtype).min
        return not self.query.is_cpu and (loses_fill or (bias is not None and bias.itemsize > dtype.itemsize))

    def _masked(self, scores: Tensor, keep: Tensor | None, bias: Tensor | None) -> Tensor:
        bias = None if bias is None else bias.to(scores.dtype)
        shown = scores if bias is None else scores + bias
        if keep is None:
            return shown
        hidden = scores.new_full((), self.fill)
        if bias is not None and self.flags & Flag.HIDDEN_ADDS_BIAS:
            hidden = hidden + bias
        return torch.where(keep, shown, scores + hidden if self.flags & Flag.HIDDEN_ADDS_SCORE else hidden)

    def _unfused(
        self, query: Tensor, key: Tensor, value: Tensor, keep: Tensor | None, bias: Tensor | None, sinks: Tensor | None
    ) -> tuple[Tensor, ...]:
        wide, group = statistics_dtype(query), query.size(1) // key.size(1)
        key, value = (x.to(wide).repeat_interleave(group, dim=1) for x in (key, value))
        scores = query.to(wide) * self.scale @ key.mT
        if self.softcap:
            scores = torch.tanh(scores / self.softcap) * self.softcap
        scores = self._masked(scores, keep, bias)
        if self.flags & (Flag.BFLOAT16_SCORES | Flag.FLOAT16_SCORES):
            scores = scores.to(torch.bfloat16 if self.flags & Flag.BFLOAT16_SCORES else torch.float16).to(wide)
        if sinks is not None:
            scores = torch.cat([scores, sinks.expand(*scores.shape[:3], 1)], dim=-1)
        row_max = scores.detach().amax(-1, keepdim=True)
        empty = (row_max == -math.inf) & (not self.flags & Flag.EMPTY_IS_NAN)
        weights = torch.exp(scores - row_max.masked_fill(empty, 0))
        total = weights.sum(-1, keepdim=True).masked_fill(empty, 1)
        out = (weights[..., : key.size(2)] / total) @ value
        return out.to(query.dtype), row_max[..., 0], total[..., 0].log()


def statistics_dtype(query: Tensor) -> torch.dtype:
    return torch.promote_types(query.dtype, torch.float32)
