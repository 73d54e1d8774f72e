"""What torch_npu's attention operators compute, as a call of SDPA."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from attnpass.errors import Declined
from attnpass.graph import flash_calls

_OPERATORS = ("fusion_attention", "fusion_attention_v3", "fused_infer_attention_score", "prompt_flash_attention")
_SPELLINGS = {f"npu.npu_{name}": f"npu_{name.removesuffix('_v3')}" for name in _OPERATORS}
_RENAMED = {"head_num": "num_heads", "scale_value": "scale", "pre_tockens": "pre_tokens", "next_tockens": "next_tokens"}
_NO_EFFECT = {"inner_precise", "gen_mask_parallel", "sync"}
_UNLIMITED, _MOST_LISTED_SEQUENCES = 2**31 - 1, 256
_DEFAULT, _GIVEN_MASK, _TOP_LEFT, _BOTTOM_RIGHT, _BAND = range(5)  # the sparse modes


def closed_as(node: Node) -> tuple[str, Callable[..., Any]] | None:
    return flash_calls.by_operator(node, _SPELLINGS, _call)


def _call(name: str, given: dict[str, Any]) -> Tensor:
    call = {_RENAMED.get(argument, argument): x for argument, x in given.items()}
    q, k, v, layout, heads = (call.pop(x) for x in ("query", "key", "value", "input_layout", "num_heads"))
    blocked, mode, behind, ahead = (call.pop(x) for x in ("atten_mask", "sparse_mode", "pre_tokens", "next_tokens"))
    scale, added, dropout = call.pop("scale"), call.pop("pse", None), 1 - call.pop("keep_prob", 1.0)
    call.pop("num_key_value_heads", None)  # the shapes say it too
    ends = [call.pop(x, None) for x in ("actual_seq_qlen", "actual_seq_kvlen")] if layout == "TND" else []
    flash_calls.require_understood(call, _NO_EFFECT)
    if mode not in range(5) or not q.is_floating_point() or {q.dtype} != {k.dtype, v.dtype}:
        raise Declined(f"The sparse mode {mode}, or quantised operands, are not understood.")
    if blocked is None:  # which switches any mode off
        mode, behind, ahead = _DEFAULT, _UNLIMITED, _UNLIMITED
    elif mode in (_TOP_LEFT, _BOTTOM_RIGHT):
        behind, ahead = _UNLIMITED, 0
    if layout == "TND":
        keep = _in_sequences(
            q, k, ends, mode, behind, ahead, has_more=added is not None or (blocked is not None and mode < _TOP_LEFT)
        )
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
        out = F.scaled_dot_product_attention(q, k, v, keep, dropout, scale=scale, enable_gqa=True)
        return out[0].transpose(0, 1)
    size = q.size(-1) // heads if layout in ("BSH", "SBH") else q.size(-1)
    q, k = (_as_heads(x, layout, size) for x in (q, k))
    v = _as_heads(v, layout, v.size(-1) // k.size(1) if layout in ("BSH", "SBH") else v.size(-1))
    if blocked is not None and "infer" in name and q.size(2) == 1:
        raise Declined("With one query this operator reads its mask in another way.")
    mask = None if blocked is None else _kept(q, k, blocked, mode, behind, ahead)
    if added is not None:
        if added.dim() != 4 or added.size(2) not in (1, q.size(2)):
            raise Declined("A compressed `pse` is not understood.")
        added = added.float() * scale  # the operator adds it before it scales
        mask = added if mask is None else torch.where(mask, added, -torch.inf)
    out = F.scaled_dot_product_attention(q, k, v, mask, dropout, scale=scale, enable_gqa=True)
    out = out if layout == "BNSD" else out.transpose(1, 2)
    return out.flatten(2) if layout == "BSH" else out.flatten(2).transpose(0, 1) if layout == "SBH" else out


def _as_heads(x: Tensor, layout: str, size: int) -> Tensor:
    """As [batch, head, token, feature]."""
    if layout not in ("BNSD", "BNSD_BSND", "BSND", "BSH", "SBH"):
        raise Declined(f"The layout {layout} is not understood.")
    x = x.transpose(0, 1) if layout == "SBH" else x
    x = x.unflatten(2, (-1, size)) if layout in ("BSH", "SBH") else x
    return x if layout.startswith("BNSD") else x.transpose(1, 2)


def _kept(q: Tensor, k: Tensor, blocked: Tensor, mode: int, behind: int, ahead: int) -> Tensor:
    """The operators' masks are true for hidden keys. From the causal modes on, the mask is only a pattern for them."""
    if mode <= _GIVEN_MASK and blocked.shape[-2:] != (q.size(2), k.size(2)):
        raise Declined("The mask is not as large as the scores.")
    given = (blocked[:, None] if blocked.dim() == 3 else blocked) == 0
    if mode == _GIVEN_MASK:
        return given
    rows = torch.arange(q.size(2), device=q.device)[:, None] + (k.size(2) - q.size(2) if mode >= _BOTTOM_RIGHT else 0)
    keys = torch.arange(k.size(2), device=q.device)
    tests = [given] if mode == _DEFAULT else []
    tests += [keys >= rows - behind] if behind < _UNLIMITED else []
    tests += [keys <= rows + ahead] if ahead < _UNLIMITED or not tests else []
    keep, *others = tests
    for other in others:
        keep = keep & other
    return keep


def _in_sequences(
    q: Tensor, k: Tensor, ends: list[Any], mode: int, behind: int, ahead: int, has_more: bool
) -> Tensor | None:
    if has_more or any(x is None or (not isinstance(x, Tensor) and len(x) > _MOST_LISTED_SEQUENCES) for x in ends):
        raise Declined("In the TND layout only sequence ends and a causal or band mode are understood.")
    if min(behind, ahead) < 0 or (
        mode == _TOP_LEFT and not (ends[0] is ends[1] or (isinstance(ends[0], list | tuple) and ends[0] == ends[1]))
    ):
        raise Declined("In the TND layout a window must end where each sequence does.")
    query_ends, key_ends = (
        x if isinstance(x, Tensor) else torch.stack([torch.full((), end, device=q.device) for end in x]) for x in ends
    )
    left, right = (-1 if limit >= _UNLIMITED else limit for limit in (behind, ahead))
    return flash_calls.in_sequences(q, k, query_ends, key_ends, left, right)
