"""Importing this registers `attn_implementation="attnpass"` with transformers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_mask
from transformers import MODEL_MAPPING, AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.integrations.sdpa_attention import create_position_bias_mask

from attnpass.entry.flex import compiled_for
from attnpass.entry.sdpa import scaled_dot_product_attention


def mask(batch_size: int, q_length: int, kv_length: int, config: Any = None, **given: Any) -> Tensor | BlockMask | None:
    """The mask as a function, in the one wrapper that transformers hands on untouched. Its blocks say nothing.

    A compiled graph never builds the tensor anyway, and for one query it is no larger than the padding.
    """
    if torch.compiler.is_compiling() or q_length == 1 or not _hands_masks_on(type(config)):
        return masking_utils.sdpa_mask(batch_size, q_length, kv_length, config=config, **given)
    function, key_offset = given.get("mask_function", masking_utils.causal_mask_function), given.get("kv_offset", 0)
    if (padding := masking_utils.prepare_padding_mask(given.get("attention_mask"), kv_length, key_offset)) is not None:
        function = masking_utils.and_masks(function, masking_utils.padding_mask_function(padding))
    # A static cache moves its offset, in place, before the layers read the mask.
    offset = offset.clone() if isinstance(offset := given.get("q_offset", 0), Tensor) else offset
    function = masking_utils.add_offsets_to_mask_function(function, offset, key_offset)
    one_block = torch.zeros(batch_size, 1, 1, 1, dtype=torch.int32, device=given.get("device"))
    lengths = q_length, kv_length
    return BlockMask.from_kv_blocks(one_block[..., 0] + 1, one_block, None, None, lengths, function, lengths)


def _hands_masks_on(config: type) -> bool:
    """Whether the model takes a mask that is no tensor, as it must for FlexAttention."""
    return bool(getattr(MODEL_MAPPING.get(config, None), "_supports_flex_attn", False))


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | BlockMask | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **more: Any,
) -> tuple[Tensor, None]:
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    causal = bool(is_causal and attention_mask is None and query.size(2) > 1)
    extras = more.get("softcap"), more.get("s_aux"), more.get("position_bias")
    given = attention_mask.mask_mod if isinstance(attention_mask, BlockMask) else attention_mask
    if not callable(given) and all(x is None for x in extras):
        out = scaled_dot_product_attention(query, key, value, given, dropout, causal, scale=scaling, enable_gqa=True)
    else:
        attend = _attend if torch.compiler.is_compiling() else compiled_for(_attend, query.device.type)
        out = attend(query, key, value, given, causal, dropout, scaling or query.size(3) ** -0.5, *extras)
    return out.transpose(1, 2).contiguous(), None


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    causal: bool,
    dropout: float,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    """Plain tensor code, which the backend turns into one kernel's call."""
    if callable(mask) or causal:
        function = mask or masking_utils.causal_mask_function
        mask = create_mask(function, query.size(0), 1, query.size(2), key.size(2), query.device)
    if bias is not None:
        mask = create_position_bias_mask(bias, mask, False, query, key)
    if softcap is None and sinks is None:
        return F.scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale, enable_gqa=True)
    key, value = (x.repeat_interleave(query.size(1) // x.size(1), 1) for x in (key, value))
    scores = query @ key.mT * scale
    scores = scores if softcap is None else torch.tanh(scores / softcap) * softcap
    if mask is not None:
        scores = scores.masked_fill(~mask, torch.finfo(scores.dtype).min) if mask.dtype == torch.bool else scores + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(*scores.shape[:3], 1).to(scores.dtype)], -1)
    weights = scores.softmax(-1, dtype=torch.float32)[..., : key.size(2)]
    return F.dropout(weights.to(value.dtype), dropout) @ value


AttentionInterface.register("attnpass", attention)
AttentionMaskInterface.register("attnpass", mask)
