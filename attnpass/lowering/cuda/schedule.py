"""The calls of the varlen kernel that one mask needs, and how to run them forward and backward."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from attnpass import compat
from attnpass.compat import cuda
from attnpass.lowering.cuda.limits import MAX_GRID
from attnpass.plans.varlen.outline import Outline, sent
from attnpass.plans.varlen.plan import Sizes
from attnpass.plans.varlen.sequences import Group, Sequences

UNLIMITED = -1


class Window(NamedTuple):
    """How far a query sees on each side of the diagonal that ends at the bottom right."""

    left: int = UNLIMITED
    right: int = UNLIMITED

    @property
    def is_causal(self) -> bool:
        return self == (UNLIMITED, 0)


class FlashSequences(Sequences[Window]):
    """Flash bounds an unlimited side by the number of keys, so a window is only used where queries are no more."""

    def __init__(self, outline: Outline) -> None:
        super().__init__(outline)
        # Under a causal mask the queries of right padding see all keys, which makes them a sequence of their own.
        keys, opens = self._key_counts[self._sequence], self._row == 0
        grows = (self._stop[opens] < self._key_counts)[self._sequence]
        self._cut(opens | (grows & (self._row == keys) & (self._stop == keys)))

    def _window(self, behind: int | None, ahead: int | None, extra_keys: int) -> Window | None:
        left, right = None if behind is None else behind + extra_keys, None if ahead is None else ahead - extra_keys
        if any(limit is not None and limit < 0 for limit in (left, right)):
            return None
        return Window(*(UNLIMITED if limit is None else limit for limit in (left, right)))

    def _band(self, window: Window) -> tuple[Tensor, Tensor]:
        keys = self._key_counts[self._sequence]
        diagonal = self._row + keys - self._query_counts[self._sequence]
        first = torch.zeros_like(keys) if window.left == UNLIMITED else diagonal - window.left
        return first, keys if window.right == UNLIMITED else diagonal + window.right

    def _for_one_call(self, window: Window, fitting: Tensor) -> Tensor:
        return fitting & (fitting.cumsum(0) <= MAX_GRID)

    def _fit(self, window: Window) -> Tensor:
        return super()._fit(window) & ((self._query_counts <= self._key_counts) | (window == Window()))


@dataclass(frozen=True)
class Tokens:
    """The queries or the keys of one call. Tensors are [token, head, feature], with the batch end to end."""

    numbers: Tensor | None  # None is all of them, in order
    starts: Tensor
    longest: int

    @classmethod
    def of(cls, numbers: Tensor, counts: Tensor, total: int, device: torch.device) -> "Tokens":
        is_all = numbers.equal(torch.arange(total))
        starts = F.pad(counts.cumsum(0), (1, 0)).int()
        return cls(None if is_all else sent(numbers, device), sent(starts, device), int(counts.max()))

    def take(self, whole: Tensor) -> Tensor:
        return whole if self.numbers is None else whole.index_select(0, self.numbers)

    def add(self, part: Tensor, total: Tensor | None, like: Tensor) -> Tensor:
        """`total`, which starts as zeros, with the part added in its place."""
        if self.numbers is None:
            return part if total is None else total.add_(part)
        return (like.new_zeros(like.shape) if total is None else total).index_add_(0, self.numbers, part)


class Call(NamedTuple):
    queries: Tokens
    keys: Tokens
    window: Window

    def operands(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        return self.queries.take(query), self.keys.take(key), self.keys.take(value)

    def lengths(self, for_backward: bool) -> tuple[Any, ...]:
        longest = longest_queries(self.queries.longest, for_backward)
        return self.queries.starts, self.keys.starts, longest, self.keys.longest, self.window.is_causal


def longest_queries(count: Any, for_backward: bool) -> Any:
    """For single queries flash folds grouped heads into rows, and lays its statistics out as backward does not."""
    return 2 if for_backward and count == 1 else count


@dataclass(frozen=True)
class Packed:
    """No two calls share a query. One that is in no call gives zeros. Operands are [batch, token, head, feature]."""

    calls: list[Call]

    @classmethod
    def of(cls, groups: list[Group[Window]], sizes: Sizes, device: torch.device) -> "Schedule":
        def call(group: Group[Window]) -> Call:
            queries = Tokens.of(group.queries, group.query_counts, sizes.batch * sizes.queries, device)
            return Call(
                queries, Tokens.of(group.keys, group.key_counts, sizes.batch * sizes.keys, device), group.window
            )

        return cls(list(map(call, groups)))

    def forward(
        self, operands: Sequence[Tensor], layout: str, scale: float, for_backward: bool
    ) -> tuple[Tensor, Tensor]:
        """The output, and each call's log-sum-exp end to end, in a tensor whose size the mask cannot change."""
        tokens = list(map(_end_to_end, operands))
        out, statistics = None, []
        for call in self.calls:
            arguments = *call.operands(*tokens), *call.lengths(for_backward), scale, list(call.window)
            part, log_sum_exp, _ = cuda.varlen_op()(*arguments)
            out = call.queries.add(part, out, tokens[0])
            statistics.append(log_sum_exp.flatten())
        saved = _statistics(operands[0], for_backward)
        if for_backward and statistics:
            torch.cat(statistics, out=saved[: sum(map(len, statistics))])
        return _shaped_like(out, operands[0]), saved

    def backward(
        self, grad: Tensor, operands: Sequence[Tensor], out: Tensor, saved: Tensor, layout: str, scale: float
    ) -> list[Tensor]:
        tokens, grad, out = list(map(_end_to_end, operands)), _end_to_end(grad), _end_to_end(out)
        no_dropout = torch.zeros(2, dtype=torch.uint64, device=grad.device)
        totals: list[Tensor | None] = [None] * 3
        for call in self.calls:
            taken = call.operands(*tokens)
            rows, heads, _ = taken[0].shape
            log_sum_exp, saved = saved[: heads * rows].view(heads, rows), saved[heads * rows :]
            results = call.queries.take(out), log_sum_exp
            arguments = *call.lengths(True), no_dropout, scale, list(call.window)
            parts = cuda.varlen_op(backward=True)(call.queries.take(grad), *taken, *results, *arguments)
            sides = zip((call.queries, call.keys, call.keys), parts, totals, tokens, strict=True)
            totals = [side.add(part, total, like) for side, part, total, like in sides]
        return [_shaped_like(total, x) for total, x in zip(totals, operands, strict=True)]


@dataclass(frozen=True)
class Whole:
    """SDPA with the mask itself, for values that do not fall into sequences."""

    opened: Tensor
    seen: Tensor

    @classmethod
    def of(cls, opened: Tensor, seen: Tensor, sizes: Sizes) -> "Schedule":
        return cls(opened.expand(-1, -1, -1, sizes.keys).contiguous(), seen)

    def _attend(self, operands: Sequence[Tensor], scale: float) -> Tensor:
        query, key, value = (x.transpose(1, 2) for x in operands)
        # A key that no query sees may hold NaN, which SDPA's mask does not stop.
        in_use = (self.opened & self.seen).any(-2)[..., None]
        key, value = (x.repeat_interleave(query.size(1) // x.size(1), 1).where(in_use, 0) for x in (key, value))
        with torch.autocast(query.device.type, enabled=False):
            out = F.scaled_dot_product_attention(query, key, value, self.opened, scale=scale)
        return out.where(self.seen, 0).transpose(1, 2)

    def forward(
        self, operands: Sequence[Tensor], layout: str, scale: float, for_backward: bool
    ) -> tuple[Tensor, Tensor]:
        return self._attend(operands, scale).contiguous(), _statistics(operands[0], for_backward)

    def backward(
        self, grad: Tensor, operands: Sequence[Tensor], out: Tensor, saved: Tensor, layout: str, scale: float
    ) -> list[Tensor]:
        with compat.autograd_inside_op():
            inputs = [x.detach().requires_grad_() for x in operands]
            return [x.contiguous() for x in torch.autograd.grad(self._attend(inputs, scale), inputs, grad)]


Schedule = Packed | Whole


def _statistics(query: Tensor, for_backward: bool) -> Tensor:
    return query.new_zeros(query.shape[:-1].numel() if for_backward else 0, dtype=torch.float32)


def _end_to_end(tensor: Tensor) -> Tensor:
    tokens = tensor.flatten(0, 1)
    return tokens if tokens.stride(-1) == 1 else tokens.contiguous()


def _shaped_like(tokens: Tensor | None, like: Tensor) -> Tensor:
    return like.new_zeros(like.shape) if tokens is None else tokens.contiguous().view(like.shape)
