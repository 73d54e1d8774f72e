"""Each model type that transformers' AutoModel knows."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from benchmarks.tiny import Guesses
from benchmarks.tiny.sizes import PLANS, Fields, sizes_named

transformers.logging.set_verbosity_error()
# Some configs leave these to a checkpoint.
_UNSET = {
    "vocab_size": 1000,
    "prediction_length": 8,
    "context_length": 32,
    "num_key_value_heads": 4,
    "vocabulary_map": {"<image>": 999},
}


def names() -> list[str]:
    return list(MODEL_MAPPING_NAMES)


def _parts(config: Any) -> list[Any]:
    inner = [x for x in vars(config).values() if isinstance(x, transformers.PretrainedConfig)]
    return [config, *(part for x in inner for part in _parts(x))]


def _build(name: str, attention: str, plan: list[Callable[[Fields], Fields]]) -> torch.nn.Module:
    config = transformers.AutoConfig.for_model(name)
    for part in _parts(config):
        for field in _UNSET.keys() & vars(part).keys():
            setattr(part, field, getattr(part, field) or _UNSET[field])
        for step in plan:
            for field, value in step(vars(part)).items():
                with contextlib.suppress(AttributeError, NotImplementedError):  # some are derived from others
                    setattr(part, field, value)
        if "use_cache" in vars(part):
            part.use_cache = False
    return transformers.AutoModel.from_config(config, attn_implementation=attention, dtype=torch.float32)


def builders(name: str, attention: str) -> list[Callable[[], torch.nn.Module]]:
    return [functools.partial(_build, name, attention, plan) for plan in PLANS]


def _pictures(fields: Fields) -> list[torch.Tensor]:
    size, channels = fields.get("image_size") or 224, fields.get("num_channels") or 3
    own = (size, size) if isinstance(size, int) else tuple(size)[-2:]
    frames = sizes_named(fields, "num_frames")
    shapes = [(2, channels, 64, 64), (1, channels, *own), (2, channels, *own), (1, channels, 256, 256)]
    shapes += [(1, *(frames[:1] or [2]), channels, *own), (1, 2, channels, 64, 64)]
    if isinstance(patch := fields.get("patch_size"), int):  # already cut into patches
        values = channels * patch * patch
        shapes += [(32, values * (fields.get("temporal_patch_size") or 1)), (32, values), (2, 16, values)]
    return [torch.randn(shape) for shape in shapes if math.prod(shape) < 2**22]


def _sounds(fields: Fields) -> list[torch.Tensor]:
    bins = sizes_named(fields, r"mel_bins|feat_(size|per_channel)|input_dim|feature_size") or [80]
    frames = [2 * x for x in sizes_named(fields, "max_source_positions")] + sizes_named(fields, "^max_length")
    return [torch.randn(shape) for n in [64, *frames] for x in bins for shape in [(2, x, n), (2, n, x)]]


def guesses(model: Any) -> Guesses:
    takes, parts = inspect.signature(model.forward).parameters, _parts(model.config)
    parts.sort(key=lambda part: "vision" in type(part).__name__.lower())
    fields = {name: x for part in parts for name, x in vars(part).items() if x is not None}
    pictures, sounds, tokens = _pictures(fields), _sounds(fields), torch.randint(5, 20, (2, 24))
    has_text = "input_ids" in takes
    # Most models of several media run on text alone, and list their other towers as model types of their own.
    optional = [None] if has_text else []
    past = (fields.get("context_length") or 64) + max(fields.get("lags_sequence") or [0])
    series = [torch.randn(2, past), torch.randn(2, past, fields.get("num_input_channels") or 1)]
    frames, grid = [None, torch.ones(2, 64, dtype=torch.long)], torch.tensor([[1, 4, 4]] * 2)
    return {
        "input_ids": [tokens, None],
        "attention_mask": [(torch.arange(24) < torch.tensor([[24], [15]])).long(), None] if has_text else frames,
        "input_features_mask": frames,
        "query_embeds": [torch.randn(2, 8, fields.get("hidden_size") or 1)],
        "encoder_hidden_states": [None, torch.randn(2, 12, fields.get("encoder_hidden_size") or 1)],
        "decoder_input_ids": [tokens[:, :7], None],
        "pixel_values": optional + pictures,
        "pixel_values_videos": [] if has_text else pictures,
        "hidden_states": pictures[::-1],
        "grid_thw": [grid],
        "image_grid_thw": [*optional, grid],
        "qformer_input_ids": [tokens],
        "spatial_shapes": [*optional, torch.tensor([[4, 4]] * 2)],
        "pixel_attention_mask": [None, torch.ones(2, 16, dtype=torch.long)],
        "input_features": optional + sounds,
        "input_values": [*optional, torch.randn(2, 3840), torch.randn(2, 1, 3840), *sounds],
        "bbox": [None, torch.zeros(2, 24, 4, dtype=torch.long)],
        "past_values": series,
        "past_time_features": [torch.randn(2, past, fields.get("num_time_features") or 0)],
        "past_observed_mask": [None, torch.ones(2, past)],
    }
