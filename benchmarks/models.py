"""Whole models from the zoo, at its benchmark size."""

import statistics

import torch

from benchmarks.timing import compiled, race, ratio
from tests.zoo import CASES, main_output

MODELS = [
    *("bert_padded_sdpa", "modernbert_padded_sdpa", "esmc_chains_sdpa", "t5_padded_sdpa", "nanogpt"),
    *("llama_all_ones_sdpa", "llama_packed_sdpa", "llama_left_padded_sdpa", "llama_static_cache_decode_sdpa"),
    *("mistral_window_sdpa", "gemma2_softcap_eager"),
    *("qwen_image_all_ones", "qwen_image_padded", "wan", "ltx", "hunyuan_video"),
]


def models(names=MODELS):
    """Two-layer models with 8 heads of 64, end to end, float32."""
    speed_ups = []
    for name in names:
        torch.compiler.reset()
        model, inputs = CASES[name]("bench")
        rivals = {
            "eager ms": model,
            "Inductor ms": compiled(model, "inductor"),
            "attnpass ms": compiled(model, "attnpass"),
        }
        want, got = (main_output(rivals[rival](**inputs)) for rival in ("eager ms", "attnpass ms"))
        torch.testing.assert_close(got, want, atol=1e-3, rtol=1e-3)
        times = race({rival: lambda f=f, x=inputs: f(**x) for rival, f in rivals.items()}, seconds=4)
        eager, stock, ours = times.values()
        speed_ups.append(min(eager, stock) / ours)
        yield {
            "model": name,
            **times,
            "against Inductor": ratio(stock, ours),
            "against the faster": ratio(speed_ups[-1], 1),
        }
    yield {"model": "geometric mean", "against the faster": ratio(statistics.geometric_mean(speed_ups), 1)}
