"""Whole programs under the mps target."""

import runpy
from pathlib import Path

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache
from transformers import LlamaConfig, LlamaModel

from tests.harness import Compiled, assert_same, padding
from tests.lowering.mps.attention import LENGTH, OPTIONS, attending, compare, operands, runs_in_shader, tensor
from tests.lowering.mps.metal import DEVICE


def test_example(capsys):
    runpy.run_path(str(Path(__file__).parents[3] / "examples" / "mps_inverted_mask.py"), run_name="__main__")
    assert "logical_not" in capsys.readouterr().out


@pytest.mark.slow
def test_llama_with_flex_attention(shaders):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = LlamaModel(LlamaConfig(vocab_size=50, num_hidden_layers=2, **sizes)).to(DEVICE).eval()
    tokens, keep = tensor(torch.randint(50, (2, 40))), tensor(padding(40, 33, total=40))

    def run(tokens, keep):
        return model(tokens, attention_mask=keep, use_cache=False).last_hidden_state

    with torch.no_grad():
        want = run(tokens, keep)
        model.set_attn_implementation("flex_attention")
        compiled = Compiled(run, fullgraph=False, dynamic=False, **OPTIONS)
        assert_same(compiled(tokens, keep), want)
    assert list(map(runs_in_shader, compiled.sites)) == [True, True]
    assert shaders


@pytest.mark.slow
def test_cache_hit_gives_the_same_answer_and_report():
    """Without a Mac the legal bodies go to Inductor's CPU kernel here, which the caches can hold."""
    ids = tensor(torch.arange(LENGTH) // 10 + (1 << 40))
    attend = attending(lambda b, h, q, k: ids[k] <= ids[q], lambda score, b, h, q, k: score + (k >> 3))
    with fresh_cache():
        first = compare(attend, *operands()).site
        hits = counters["aot_autograd"]["autograd_cache_hit"]
        torch.compiler.reset()
        assert compare(attend, *operands()).site == first
    assert counters["aot_autograd"]["autograd_cache_hit"] > hits
    assert first.rewrites == ["shift", "wide_integers"]
