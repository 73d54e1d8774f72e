"""What the operators of torch's `varlen_attn` and of flash-attn compute, as plain tensor code for any device."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from attnpass import compat
from attnpass.errors import Declined
from attnpass.graph.nodes import example

_SPELLINGS = {
    "torch_attn._varlen_attn": "varlen_attn",
    "flash_attn._flash_attn_forward": "flash_attn",
    "flash_attn._flash_attn_varlen_forward": "flash_attn",
}
_RENAMED = {"query": "q", "key": "k", "value": "v", "cu_seq_q": "cu_seqlens_q", "cu_seq_k": "cu_seqlens_k"}
_RENAMED |= {"is_causal": "causal", "scale": "softmax_scale"}
_NO_EFFECT = {"max_q", "max_k", "max_seqlen_q", "max_seqlen_k", "enable_gqa", "num_splits", "zero_tensors"}


def closed_as(node: Node) -> tuple[str, Callable[..., Any]] | None:
    return by_operator(node, _SPELLINGS, _call)


def by_operator(
    node: Node, spellings: Mapping[str, str], body: Callable[[str, dict[str, Any]], Tensor]
) -> tuple[str, Callable[..., Any]] | None:
    """For a call of one of these operators. `body` gets its name and its arguments, and gives its first result."""
    if not isinstance(target := node.target, compat.OpOverload | compat.OpOverloadPacket):
        return None
    if (name := str(target).removesuffix(".default")) not in spellings:
        return None
    op, has_parts = (
        target if isinstance(target, compat.OpOverload) else target.default,
        isinstance(example(node), tuple),
    )

    def run(*args: Any, **kwargs: Any) -> Any:
        out = body(name, compat.named_arguments(op, args, kwargs))
        return (out,) if has_parts else out

    return spellings[name], run


def require_understood(rest: Mapping[str, Any], harmless: Collection[str]) -> None:
    for name, value in rest.items():
        if name not in harmless and (isinstance(value, Tensor) or value not in (None, 0, "")):
            raise Declined(f"The argument `{name}` is not understood.")


def _call(_: str, given: dict[str, Any]) -> Tensor:
    call = {_RENAMED.get(name, name): x for name, x in given.items()}
    q, k, v = (call.pop(name) for name in "qkv")
    if q.is_cuda:
        raise Declined("On CUDA this call's own kernel already skips hidden keys.")
    left, right = call.pop("window_size", None) or (call.pop(f"window_size_{side}", -1) for side in ("left", "right"))
    right = 0 if call.pop("causal") else right
    starts = call.pop("cu_seqlens_q", None), call.pop("cu_seqlens_k", None)
    scale, dropout, softcap = call.pop("softmax_scale"), call.pop("dropout_p", 0.0), call.pop("softcap", 0.0)
    require_understood(call, _NO_EFFECT)
    if starts[0] is None:
        rows = torch.arange(q.size(1), device=q.device) + (k.size(1) - q.size(1))
        keep = _in_window(rows, torch.arange(k.size(1), device=q.device), left, right, None)
        return _attend(q, k, v, keep, scale, dropout, softcap)
    if starts[1] is None:
        raise Declined("The keys have no sequence starts.")
    keep = in_sequences(q, k, starts[0][1:], starts[1][1:], left, right)
    return _attend(q[None], k[None], v[None], keep, scale, dropout, softcap)[0]


def in_sequences(q: Tensor, k: Tensor, query_ends: Tensor, key_ends: Tensor, left: int, right: int) -> Tensor | None:
    """The mask for sequences that lie end to end. A window is aligned at each one's end."""
    rows, keys = torch.arange(q.size(0), device=q.device), torch.arange(k.size(0), device=q.device)
    query_ends, key_ends = (x.to(q.device, torch.int64).contiguous() for x in (query_ends, key_ends))
    ours, theirs = torch.searchsorted(query_ends, rows, right=True), torch.searchsorted(key_ends, keys, right=True)
    rows = rows + F.pad(key_ends - query_ends, (0, 1))[ours]
    # Tokens after the last sequence belong to none.
    return _in_window(rows, keys, left, right, (ours[:, None] == theirs) & (theirs < key_ends.size(0)))


def _in_window(rows: Tensor, keys: Tensor, left: int, right: int, keep: Tensor | None) -> Tensor | None:
    """A negative limit is none."""
    tests = [] if keep is None else [keep]
    tests += [keys >= rows[:, None] - left] if left >= 0 else []
    tests += [keys <= rows[:, None] + right] if right >= 0 else []
    return functools.reduce(torch.logical_and, tests) if tests else None


def _attend(
    q: Tensor, k: Tensor, v: Tensor, keep: Tensor | None, scale: float | None, dropout: float, softcap: float
) -> Tensor:
    """On [batch, token, head, feature]. A row with no key gives zeros."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if not softcap:
        return F.scaled_dot_product_attention(q, k, v, keep, dropout, scale=scale, enable_gqa=True).transpose(1, 2)
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    scores = torch.tanh((q @ k.transpose(2, 3)).float() * ((scale or q.size(3) ** -0.5) / softcap)) * softcap
    weights = (
        scores.softmax(3) if keep is None else scores.masked_fill(~keep, -torch.inf).softmax(3).masked_fill(~keep, 0)
    )
    return (F.dropout(weights.to(v.dtype), dropout) @ v).transpose(1, 2)
