"""The calls of fusion attention that one mask needs, and how to run them forward and backward."""

import math
from dataclasses import dataclass
from typing import Any

import sympy
import torch
import torch.nn.functional as F
from torch import Tensor

from attnpass.lowering.npu import vendor
from attnpass.lowering.npu.vendor import STATISTICS_WIDTH, TND, SparseMode, Window
from attnpass.lowering.varlen import BNSD, BSND
from attnpass.plans.varlen.plan import Sizes
from attnpass.plans.varlen.sequences import Group, Sequences


class FusionSequences(Sequences[Window]):
    def _window(self, behind: int | None, ahead: int | None, extra_keys: int) -> Window | None:
        return vendor.window_of(*(None if x is None else sympy.Integer(x) for x in (behind, ahead, extra_keys)))

    def _band(self, window: Window) -> tuple[Tensor, Tensor]:
        diagonal = self._row
        if window.mode is not SparseMode.TOP_LEFT_CAUSAL:
            diagonal = diagonal + (self._key_counts - self._query_counts)[self._sequence]
        return diagonal - window.before, diagonal + window.after

    def _for_one_call(self, window: Window, fitting: Tensor) -> Tensor:
        chosen = fitting & (fitting.cumsum(0) <= vendor.MAX_SEQUENCES)
        for counts in (self._query_counts, self._key_counts):
            chosen &= (counts * chosen).cumsum(0) <= vendor.MAX_TOKENS
        return chosen


@dataclass(frozen=True)
class Tokens:
    """Some tokens of a tensor: one slice of every batch entry, or any of them end to end as TND."""

    index: tuple[slice, slice] | tuple[Tensor, Tensor] | None  # into [batch, token]; None is all, end to end
    is_all: bool

    @classmethod
    def sliced(cls, numbers: Tensor, counts: Tensor, batch: int, length: int) -> "Tokens | None":
        start, count = int(numbers[0]), int(counts[0])
        if start + count > length or counts.tolist() != [count] * batch:
            return None
        grid = torch.arange(batch)[:, None] * length + torch.arange(start, start + count)
        return (
            cls((slice(None), slice(start, start + count)), count == length) if grid.flatten().equal(numbers) else None
        )

    @classmethod
    def gathered(cls, numbers: Tensor, batch: int, length: int, device: torch.device) -> "Tokens":
        if numbers.equal(torch.arange(batch * length)):
            return cls(None, True)
        entries, positions = torch.stack([numbers // length, numbers % length]).to(device)
        return cls((entries, positions), False)

    def take(self, whole: Tensor, layout: str) -> Tensor:
        tokens = _swapped(whole, layout)
        return tokens.flatten(0, 1) if self.index is None else _swapped(tokens[self.index], layout)

    def put(self, part: Tensor, whole: Tensor | None, like: Tensor, layout: str) -> Tensor:
        """`whole` with the part in its place. It starts as zeros."""
        if self.is_all:
            return _swapped(part.unflatten(0, (like.size(0), -1)), layout).contiguous() if part.dim() == 3 else part
        whole = like.new_zeros(like.shape) if whole is None else whole
        _swapped(whole, layout)[self.index] = _swapped(part, layout)
        return whole


_ALL_TOKENS = Tokens((slice(None), slice(None)), True)


def _swapped(tensor: Tensor, layout: str) -> Tensor:
    """Between the layout and BSND. A TND tensor stays as it is."""
    return tensor.transpose(1, 2) if layout == BNSD and tensor.dim() == 4 else tensor


@dataclass(frozen=True)
class Call:
    queries: Tokens
    keys: Tokens
    options: dict[str, Any]

    @classmethod
    def of(cls, group: Group[vendor.Window], sizes: Sizes, device: torch.device) -> "Call":
        options: dict[str, Any] = group.window.options
        if group.window.is_compressed:
            options["atten_mask"] = vendor.compressed_mask(device)
        queries = Tokens.sliced(group.queries, group.query_counts, sizes.batch, sizes.queries)
        keys = Tokens.sliced(group.keys, group.key_counts, sizes.batch, sizes.keys)
        if queries is None or keys is None:
            queries = Tokens.gathered(group.queries, sizes.batch, sizes.queries, device)
            keys = Tokens.gathered(group.keys, sizes.batch, sizes.keys, device)
            options |= vendor.sequence_ends(group.query_counts.cumsum(0), group.key_counts.cumsum(0))
        return cls(queries, keys, options)

    def operands(self, query: Tensor, key: Tensor, value: Tensor, layout: str) -> tuple[list[Tensor], int, str]:
        """(Q, K and V, head_num, input_layout)."""
        taken = [self.queries.take(query, layout), self.keys.take(key, layout), self.keys.take(value, layout)]
        return taken, _swapped(query, layout).size(2), TND if taken[0].dim() == 3 else layout


@dataclass(frozen=True)
class Schedule:
    """No two calls share a query or a key. Queries that are in no call, or not `seen`, give zeros."""

    calls: list[Call]
    seen: Tensor | None = None  # set if a call also computes rows that have no key

    @classmethod
    def of(cls, groups: list[Group[vendor.Window]], sizes: Sizes, device: torch.device) -> "Schedule":
        return cls([Call.of(group, sizes, device) for group in groups])

    @classmethod
    def whole(cls, opened: Tensor, seen: Tensor, sizes: Sizes) -> "Schedule":
        """One call with the mask itself."""
        shape = vendor.legal_mask_shape(opened.shape, (sizes.batch, opened.size(1), sizes.queries, sizes.keys))
        blocked = opened.logical_not().expand(shape).contiguous()
        return cls([Call(_ALL_TOKENS, _ALL_TOKENS, {"atten_mask": blocked, **vendor.GIVEN_MASK.options})], seen)

    def forward(
        self, inputs: tuple[Tensor, ...], layout: str, scale: float, for_backward: bool
    ) -> tuple[Tensor, Tensor]:
        """The output, and each call's softmax statistics end to end, in a tensor whose size the mask cannot change."""
        query, key, value = inputs
        out, statistics = None, [query.new_empty(0, dtype=torch.float32)]
        for call in self.calls:
            operands, heads, call_layout = call.operands(query, key, value, layout)
            part, row_max, row_sum, *_ = vendor.forward_op()(*operands, heads, call_layout, scale=scale, **call.options)
            out = call.queries.put(part, out, query, layout)
            statistics += [row_max.flatten(), row_sum.flatten()]
        out = query.new_zeros(query.shape) if out is None else self._zero_unseen(out, layout).contiguous()
        if not for_backward:
            return out, statistics[0]
        joined = torch.cat(statistics)
        return out, F.pad(joined, (0, statistics_size(query) - len(joined)))

    def backward(
        self, grad: Tensor, inputs: tuple[Tensor, Tensor, Tensor], out: Tensor, saved: Tensor, layout: str, scale: float
    ) -> list[Tensor]:
        grad = self._zero_unseen(grad, layout)
        totals: list[Tensor | None] = [None] * 3
        for call in self.calls:
            operands, heads, call_layout = call.operands(*inputs, layout)
            rows = (operands[0].transpose(1, 2) if call_layout == BSND else operands[0]).shape[:-1]
            size = statistics_size(operands[0])
            (row_max, row_sum), saved = saved[:size].view(2, *rows, STATISTICS_WIDTH), saved[size:]
            parts = vendor.backward_op()(
                *operands,
                call.queries.take(grad, layout),
                heads,
                call_layout,
                softmax_max=row_max,
                softmax_sum=row_sum,
                attention_in=call.queries.take(out, layout),
                scale_value=scale,
                **call.options,
            )
            for position, tokens in enumerate((call.queries, call.keys, call.keys)):
                totals[position] = tokens.put(parts[position], totals[position], inputs[position], layout)
        pairs = zip(totals, inputs, strict=True)
        return [x.new_zeros(x.shape) if total is None else total.contiguous() for total, x in pairs]

    def _zero_unseen(self, rows: Tensor, layout: str) -> Tensor:
        if self.seen is None:
            return rows
        return torch.where(self.seen if layout == BNSD else self.seen.transpose(1, 2), rows, 0)


def statistics_size(query: Tensor) -> int:
    """The elements of softmax_max and softmax_sum together."""
    return 2 * STATISTICS_WIDTH * math.prod(query.shape[:-1])
