"""The run-time side of a user's kernel: tensor code around the function that supplies what it cannot be told."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor


@dataclass(frozen=True)
class Call:
    function: Callable[..., Tensor]
    takes: Collection[str]  # the function's parameters after Q, K and V
    scale: float
    softcap: float
    dropout: float
    causal: bool
    empty_rows: Literal["zero", "nan", "mean"]
    adds_score: bool  # a hidden score is added to and not overwritten, so it keeps its gradient and its NaN
    differentiable: bool
    merged_statistics: bool

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, keep: Tensor | None, bias: Tensor | None, sinks: Tensor | None
    ) -> Tensor:
        # Q, K and V already have the dtype that autocast chose for the site.
        with torch.autocast(query.device.type, enabled=False):
            poisoned = None
            if keep is not None and not self.adds_score:
                bad = key.isnan().any(-1, keepdim=True)
                key, poisoned = key.masked_fill(bad, 0), (keep & _per_head(bad, query).mT).any(-1, keepdim=True)
            seen, keep, bias = _without_empty_rows(keep, bias)
            out = self._attend(query, key, value, keep, bias, sinks)
            if seen is not None:
                out = torch.where(seen, out, self._empty_row(query, key, value))
            return out if poisoned is None else torch.where(poisoned, math.nan, out)

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, keep: Tensor | None, bias: Tensor | None, sinks: Tensor | None
    ) -> Tensor:
        if keep is not None and "mask" not in self.takes:
            bias = torch.where(keep, query.new_zeros(()) if bias is None else bias, -math.inf)
        if "groups" not in self.takes:
            key, value = _per_head(key, query), _per_head(value, query)
        keep, bias = (None if x is None else x.expand(-1, -1, query.size(2), key.size(2)) for x in (keep, bias))
        features: dict[str, Any] = {"mask": keep, "bias": bias, "sinks": sinks, "groups": query.size(1) // key.size(1)}
        features |= {"scale": self.scale, "causal": self.causal, "softcap": self.softcap, "dropout": self.dropout}
        out = self.function(query, key, value, **{name: features[name] for name in self.takes})
        shape = (*query.shape[:3], value.size(3))
        if not isinstance(out, Tensor) or out.shape != shape or out.device != query.device:
            got = f"{tuple(out.shape)} on {out.device}" if isinstance(out, Tensor) else f"a {type(out).__name__}"
            raise TypeError(f"A kernel returns one tensor of shape {shape} on {query.device}, and this returned {got}")
        return out.to(query.dtype)

    def _empty_row(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor | float:
        if self.empty_rows != "mean":
            return 0.0 if self.empty_rows == "zero" else math.nan
        mean = value.mean(-2, keepdim=True)
        row = _per_head(mean, query)
        if not (self.adds_score and self.differentiable):
            return row
        # The fill swallows the scores but not their gradient, which is that of Q K^T (V - mean) * scale / keys.
        wide, keys = torch.promote_types(query.dtype, torch.float32), key.size(2)
        centred = (value - mean).detach().to(wide) * self.scale / keys
        carrier = query.to(wide) @ _per_head(key.to(wide).mT @ centred, query) + row
        # Eager's fused CPU kernel gives each key the weight 1 in backward.
        carrier = carrier * keys if self.merged_statistics else carrier
        return row.detach() + (carrier - carrier.detach()).nan_to_num(0).to(row.dtype)


def _per_head(tensor: Tensor, query: Tensor) -> Tensor:
    """A tensor over the heads of K and V, repeated for each head of Q."""
    heads, kv_heads = query.size(1), tensor.size(1)
    return tensor if heads == kv_heads else tensor[:, :, None].expand(-1, -1, heads // kv_heads, -1, -1).flatten(1, 2)


def _without_empty_rows(keep: Tensor | None, bias: Tensor | None) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Which rows see a key, and the mask and bias with the other rows opened, so that no kernel divides by zero."""
    finite = None if bias is None else bias != -math.inf
    visible = finite if keep is None else keep if finite is None else keep & finite
    if visible is None:
        return None, None, None
    seen = visible.any(-1, keepdim=True)
    return seen, None if keep is None else keep | ~seen, None if bias is None else torch.where(seen, bias, 0)
