"""Every mask_mod and score_mod of attn-gym and transformers, at a small size. Each entry builds an attention call."""

import importlib
from types import SimpleNamespace
from unittest import mock

import torch
from attn_gym import masks, mods
from attn_gym.masks import vsa
from torch.nn.attention.flex_attention import flex_attention
from transformers import masking_utils as hf
from transformers.integrations import flex_attention as hf_flex

from tests.lowering.mps.attention import BATCH, HEADS, LENGTH, attending, tensor
from tests.lowering.mps.metal import DEVICE


def _random(*shape):
    return tensor(torch.randn(shape))


def _integers(limit, *shape):
    return tensor(torch.randint(limit, shape))


def _offsets():
    return tensor([0, 10, 37, LENGTH])


def _documents():
    return tensor([[1] * 20 + [2] * 30 + [0] * 14, [1] * 45 + [2] * 19])


def _positions():
    return tensor([[*range(20), *range(44)], [*range(45), *range(19)]])


def _tree():
    return masks.build_tree_ancestor_matrix([-1, *((i - 1) // 2 for i in range(1, LENGTH))], DEVICE)


def _model(name):
    return importlib.import_module(f"transformers.models.{name}.modeling_{name}")


def _prefill_overlay():
    """This mod is local to the function that builds the model's mask, so it is caught on its way to the builder."""
    module = _model("unlimited_ocr")
    layer = SimpleNamespace(
        _layer_type="reference_sliding_attention",
        prefill_length=12,
        prefill_cumulative_length=12,
        get_mask_sizes=lambda query_length: (LENGTH, 3),
    )
    config, cache = SimpleNamespace(_attn_implementation="flex_attention"), SimpleNamespace(layers=[layer])
    with mock.patch.object(module, "create_sliding_window_causal_mask", lambda **given: given["or_mask_function"]):
        return module.create_reference_sliding_window_causal_mask(config, _random(BATCH, LENGTH, 8), None, cache)


GYM_MASKS = {
    "causal": lambda: masks.causal_mask,
    "batchify": lambda: masks.batchify_mask_mod(masks.causal_mask, 12),
    "block_diffusion": lambda: masks.generate_block_diffusion_mask(LENGTH // 2, 4),
    "dilated_window": lambda: masks.generate_dilated_sliding_window(12, 3),
    "document": lambda: masks.generate_doc_mask_mod(masks.causal_mask, _offsets()),
    "packed_document": lambda: masks.generate_packed_causal_doc_mask_mod(_offsets()),
    "flamingo": lambda: masks.generate_vision_cross_attention_mask_mod(tensor([[0, 30], [20, 60]]), LENGTH // 2),
    "global_window": lambda: masks.generate_global_sliding_window(5, _integers(9, LENGTH) == 0),
    "jetspec_tree": lambda: masks.generate_jetspec_tree_causal_mask_mod(6, _tree()),
    "jetspec_training": lambda: masks.generate_jetspec_training_mask_mod(10, 6),
    "natten": lambda: masks.generate_natten(8, 8, 3, 3),
    "tiled_natten": lambda: masks.generate_tiled_natten(8, 8, 3, 3, 4, 4),
    "morton_natten": lambda: masks.generate_morton_natten(8, 8, 3, 3),
    "prefix_lm": lambda: masks.generate_prefix_lm_mask(11),
    "shared_prefix": lambda: masks.generate_shared_prefix_mask_mod(_offsets(), tensor([0, 0, 0])),
    "sliding_window": lambda: masks.generate_sliding_window(9),
    "sta_2d": lambda: masks.generate_sta_mask_mod_2d((6, 8), (2, 6), (2, 2), 10),
    "sta_3d": lambda: masks.generate_sta_mask_mod_3d((2, 4, 6), (1, 2, 4), (1, 2, 2), 10),
    "svg_spatial": lambda: masks.generate_spatial_head_mask_mod(4, 6, 10, 2, True, 8),
    "svg_temporal": lambda: masks.generate_temporal_head_mask_mod(4, 6, 10, 2),
    "vsa": lambda: masks.generate_vsa_mask_mod(_integers(8, BATCH, HEADS, 8, 3), 8, _integers(8, 8) + 1),
    "vsa_padding": lambda: vsa.generate_vsa_padding_mask_mod(_integers(8, 8) + 1, 8),
}
GYM_SCORES = {
    "activation": mods.generate_activation_score_mod,
    "alibi": lambda: mods.generate_alibi_bias(HEADS),
    "graphormer_spatial": lambda: mods.generate_graphormer_spatial_bias(
        _random(HEADS, 5), _integers(5, BATCH, LENGTH, LENGTH)
    ),
    "graphormer_edge": lambda: mods.generate_graphormer_edge_bias(
        _random(HEADS, 3, 4), _integers(4, BATCH, LENGTH, LENGTH, 3), _integers(4, BATCH, LENGTH, LENGTH)
    ),
    "mla_rope": lambda: mods.generate_mla_rope_score_mod(
        _random(BATCH, HEADS, LENGTH, 64), _random(BATCH, 1, LENGTH, 64), HEADS, 0.125
    ),
    "sandwich": lambda: mods.generate_sandwich_bias(HEADS, LENGTH, 16, DEVICE),
    "softcap": lambda: mods.generate_tanh_softcap(2),
    "approximate_softcap": lambda: mods.generate_tanh_softcap(2, approx=True),
}
TRANSFORMERS_MASKS = {
    "causal": lambda: hf.causal_mask_function,
    "bidirectional": lambda: hf.bidirectional_mask_function,
    "sliding_causal": lambda: hf.sliding_window_causal_mask_function(9),
    "sliding_bidirectional": lambda: hf.sliding_window_bidirectional_mask_function(9),
    "chunked": lambda: hf.chunked_causal_mask_function(12, tensor([0, 5])),
    "blockwise": lambda: hf.or_masks(hf.causal_mask_function, hf.blockwise_overlay(_documents() - 1)),
    "padding": lambda: hf.padding_mask_function(_documents() > 0),
    "packed": lambda: hf.packed_sequence_mask_function(_documents()),
    "remapped": lambda: hf.remap_positions_for_packed_sequence(hf.sliding_window_overlay(9), _positions()),
    "offsets": lambda: hf.add_offsets_to_mask_function(hf.causal_mask_function, tensor(7), 2),
    "gemma4_window": lambda: _model("gemma4").sliding_window_mask_function((9, 4)),
    "t5gemma2_window": lambda: _model("t5gemma2").sliding_window_mask_function(9, is_causal=False),
    "moonshine_window": lambda: _model("moonshine_streaming").sliding_window_mask_function((9, 4)),
    "nemotron_chunks": lambda: _model("nemotron_asr_streaming").chunked_limited_mask_function(12, 5),
    "weathernext_band": lambda: _model("weathernext2").banded_mask_function(_random(BATCH, 1, LENGTH, LENGTH) > 0),
    "unlimited_ocr_prefill": _prefill_overlay,
    "document_causal": lambda: _document_mod(),
    "document_chunked": lambda: _document_mod(attention_chunk_size=12),
    "document_bidirectional": lambda: _document_mod(is_causal=False),
    "document_offsets": lambda: _document_mod(offsets=(tensor(5), tensor(2))),
}


def _document_mod(**options):
    with mock.patch.object(hf_flex, "create_block_mask", lambda mask_mod, **_: mask_mod):
        return hf_flex.make_flex_block_causal_mask(_documents(), **options)


def _forward(function, *args, **options):
    """The score_mod is local to the model's attention function, so that function is what runs."""
    module = SimpleNamespace(training=False)
    return lambda q, k, v: function(module, q, k, v, *args, **options)[0]


TRANSFORMERS_SCORES = {
    "softcap": lambda: _forward(hf_flex.flex_attention_forward, None, softcap=2.0),
    "score_mask": lambda: _forward(hf_flex.flex_attention_forward, _random(BATCH, 1, LENGTH, LENGTH + 3)),
    "position_bias": lambda: _forward(
        hf_flex.flex_attention_forward, None, position_bias=_random(BATCH, HEADS, LENGTH, LENGTH)
    ),
    "doge": lambda: _forward(_model("doge").flex_attention_forward, _random(BATCH, HEADS, LENGTH, LENGTH), softcap=2.0),
}


def uncompiled_flex():
    """transformers compiles flex_attention itself, which would put Inductor into the eager reference."""
    return mock.patch.object(hf_flex, "WrappedFlexAttention", lambda training: lambda: flex_attention)


CASES = {
    **{f"gym_{name}": lambda make=make: attending(mask_mod=make()) for name, make in GYM_MASKS.items()},
    **{f"gym_{name}": lambda make=make: attending(score_mod=make()) for name, make in GYM_SCORES.items()},
    **{f"hf_{name}": lambda make=make: attending(mask_mod=make()) for name, make in TRANSFORMERS_MASKS.items()},
    **{f"hf_{name}": make for name, make in TRANSFORMERS_SCORES.items()},
}
