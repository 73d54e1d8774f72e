"""Compile two unchanged models with attnpass, and compare them with eager and with stock torch.compile.

The weights are random, so nothing is downloaded. Compiling takes a minute or two.
"""

import statistics
import timeit

import torch
from diffusers import QwenImageTransformer2DModel
from transformers import MistralConfig, MistralModel

import attnpass


def mistral():
    """A sliding window of 256 over 2048 tokens, with a quarter of them left padding."""
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 2}
    model = MistralModel(MistralConfig(vocab_size=1000, num_hidden_layers=2, sliding_window=256, **sizes))
    return model, {"input_ids": torch.randint(1000, (1, 2048)), "attention_mask": (torch.arange(2048) >= 512)[None]}


def qwen_image():
    """Joint attention over a padded prompt and an image, so the mask has a hole in the middle."""
    model = QwenImageTransformer2DModel(
        num_layers=2, num_attention_heads=8, attention_head_dim=64, joint_attention_dim=256, axes_dims_rope=(16, 24, 24)
    )
    return model, {
        "hidden_states": torch.randn(1, 32 * 32, 64),
        "encoder_hidden_states": torch.randn(1, 512, 256),
        "encoder_hidden_states_mask": (torch.arange(512) < 40)[None],
        "timestep": torch.tensor([0.5]),
        "img_shapes": [[(1, 32, 32)]],
    }


@torch.no_grad()
def compare(model, inputs):
    print(f"\n{type(model).__name__}\n\n{attnpass.explain(model)(**inputs)}\n", flush=True)
    ours, stock = torch.compile(model, backend="attnpass"), torch.compile(model)
    error = (ours(**inputs)[0] - model(**inputs)[0]).abs().max()
    print(f"Largest error against eager: {error:.1e}")
    assert error < 1e-3
    stock(**inputs)
    turns = [[timeit.timeit(lambda f=f: f(**inputs), number=1) for f in (stock, ours)] for _ in range(7)]
    before, after = (1000 * statistics.median(times) for times in zip(*turns, strict=True))
    print(f"Stock Inductor {before:.0f} ms, attnpass {after:.0f} ms: speed-up {before / after:.2f}x")


torch.manual_seed(0)
for build in (mistral, qwen_image):
    model, inputs = build()
    compare(model.eval(), inputs)
