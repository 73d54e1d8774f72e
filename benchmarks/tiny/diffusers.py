"""Each model class of diffusers."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import diffusers
import torch

from benchmarks.tiny import Guesses
from benchmarks.tiny.sizes import PLANS, Fields, sizes_named

diffusers.logging.set_verbosity_error()
_TEXT = r"(text|txt|caption|cap_feat|context|cross_attention|joint_attention|encoder_hid)\w*(dim|channels|size)"


def names() -> list[str]:
    classes = {name: getattr(diffusers.models, name) for name in dir(diffusers.models)}
    models = {name: x for name, x in classes.items() if inspect.isclass(x) and issubclass(x, diffusers.ModelMixin)}
    return [name for name, x in models.items() if x is not diffusers.ModelMixin]


def _thin(fields: Fields) -> Fields:
    """The stages of a convolutional model."""
    stages = {name: x for name, x in fields.items() if name.endswith("block_out_channels") and x}
    first = {name: 32 for name in ("base_dim", "decoder_base_dim", "ch") if fields.get(name)}
    return first | {name: [64 if n == min(x) else 128 for n in x] for name, x in stages.items()}


def _filled(fields: Fields) -> Fields:
    """The sizes that a config leaves to a checkpoint, and those that the inputs must have."""
    unset = {"in_channels": 32, "out_channels": 4, "patch_size": 2, "num_attention_heads": 4, "attention_head_dim": 32}
    unset |= dict.fromkeys(["cross_attention_dim", "caption_channels", "num_embeds_ada_norm"], 64)
    fixed = {"sample_size": 8, "sample_height": 8, "sample_width": 8, "sample_frames": 1, "max_text_seq_length": 12}
    return {name: x for name, x in unset.items() if fields.get(name, 0) is None} | {
        name: x for name, x in fixed.items() if name in fields
    }


def _build(name: str, plan: list[Callable[[Fields], Fields]]) -> torch.nn.Module:
    model = getattr(diffusers.models, name)
    fields = {key: x.default for key, x in inspect.signature(model).parameters.items() if x.default is not x.empty}
    for step in plan:
        fields |= step(fields)
    return model(**fields)


def builders(name: str, attention: str) -> list[Callable[[], torch.nn.Module]]:
    """Each model has one way to write attention."""
    return [
        functools.partial(_build, name, plan)
        for plan in [[*PLANS[0], _thin], [*PLANS[0], _filled, _thin], [*PLANS[0], _filled], PLANS[1]]
    ]


def guesses(model: Any) -> Guesses:
    fields, takes = dict(model.config), inspect.signature(model.forward).parameters
    channels = sizes_named(fields, r"^(in|input|latent|audio|in_visual)_(channels|dim)$")
    layouts = [lambda c: (2, c, 8, 8), lambda c: (2, c, 1, 8, 8), lambda c: (2, 16, c), lambda c: (2, 1, c, 8, 8)]
    layouts += [lambda c: (1, c, 32, 32), lambda c: (1, c, 5, 32, 32), lambda c: (2, c, 64), lambda c: (1, c, 4096)]
    layouts += [lambda c: (1, c, 9, 32, 32)]
    # What the first layer of each part takes is the width of some input.
    layers = ([x for x in part.modules() if isinstance(x, torch.nn.Linear)] for part in model.children())
    widths = list(dict.fromkeys([*sizes_named(fields, _TEXT), *(x[0].in_features for x in layers if x)]))
    latents = [torch.randn(layout(c)) for c in [*channels[:2], 3] for layout in layouts] + [
        torch.randn(2, 16, x) for x in widths
    ]
    texts = [torch.randn(2, 12, x) for x in widths]
    pooled = [torch.randn(2, x) for x in [*sizes_named(fields, "pooled"), *widths]]
    mask, step, size = torch.arange(12) < torch.tensor([[12], [7]]), torch.tensor([1, 5]), torch.full((2, 2), 8.0)
    axes = next((len(x) for name, x in fields.items() if "axes" in name and isinstance(x, list | tuple)), 3)
    found = {
        "hidden_states sample latents x z": latents,
        "timestep timesteps r_timestep timestep_r": [step.float(), step, step[:1], step[:, None].float()],
        "encoder_attention_mask encoder_hidden_states_mask encoder_mask": [mask, None],
        "original_size target_size crop_coords": [size],
        "guidance class_labels": [None, step],
        "encoder_hidden_states": [*texts, None],
        "pooled_projections": pooled,
        "controlnet_cond": [torch.randn(2, 3, 64, 64), *latents[:3]],
        "img_ids": [torch.rand(16, axes), torch.rand(2, 16, axes)],
        "txt_ids": [torch.rand(12, axes), torch.rand(2, 12, axes)],
        "img_shapes": [[[(1, 4, 4)]] * 2],
        "position_ids": [torch.rand(28, axes), torch.rand(2, 28, axes)],
        "padding_mask": [None, torch.zeros(1, 1, 8, 8)],
    }
    grid = {"num_frames": [1], "height width": [4]} if "height" in takes else {}
    known = {name: values for names, values in (found | grid).items() for name in names.split()}
    others = [name for name, x in takes.items() if x.default is x.empty and name not in known]
    anything = [*texts, *pooled, step, *latents[:3]]
    known |= {name: [mask] if "mask" in name else anything for name in others}
    # Some arguments have a default of None and are needed all the same.
    optional = [name for name, x in takes.items() if x.default is None and name not in known]
    return known | {name: [None, *anything] for name in optional if re.search("hidden_states|embed", name)}
