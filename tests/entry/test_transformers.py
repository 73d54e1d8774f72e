import copy

import pytest
import torch
import transformers

import attnpass.transformers
from tests.entry.test_eager import running
from tests.harness import Compiled, assert_same, padding
from tests.passes.test_tokens import SMALL

GROUPED = SMALL | {"num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0, "vocab_size": 100}
CONFIGS = {
    "mistral": GROUPED | {"sliding_window": 5},
    "gemma2": GROUPED | {"sliding_window": 5, "attn_logit_softcapping": 0.01},
    "gpt_oss": GROUPED | {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 1},
    "bert": SMALL | {"vocab_size": 100},
    "t5": {"num_layers": 1, "d_model": 32, "d_kv": 8, "num_heads": 4, "d_ff": 40, "vocab_size": 100},
}


def pair(name, kind=transformers.AutoModel):
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name])
    kind = transformers.AutoModelForTextEncoding if name == "t5" else kind
    eager, ours = (kind.from_config(copy.deepcopy(config), attn_implementation=x).eval() for x in ("eager", "attnpass"))
    ours.load_state_dict(eager.state_dict())
    return eager, ours


def batch(length=13):
    real = padding(length, 6, total=length).flip(1)
    return {"input_ids": torch.randint(5, 90, real.shape) * real, "attention_mask": real.long()}


@pytest.mark.parametrize("name", CONFIGS)
def test_outputs_and_gradients_equal_eagers(name):
    inputs, results = batch(), []
    for model in pair(name):
        with running("attnpass::attend", times=None if results else 0):
            out = model(**inputs)[0] * inputs["attention_mask"][..., None]
        results.append((out, torch.autograd.grad(out.sin().sum(), list(model.parameters()), materialize_grads=True)))
    torch.testing.assert_close(*results, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(cache):
    inputs = batch() | {"max_new_tokens": 6, "do_sample": False, "cache_implementation": cache}
    assert_same(*(model.generate(**inputs) for model in pair("mistral", transformers.AutoModelForCausalLM)))


@torch.no_grad()
def test_no_dense_mask_is_built():
    model, inputs = pair("mistral")[1], batch(1500)
    model(**inputs)
    with torch.profiler.profile(profile_memory=True) as profile:
        model(**inputs)
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 1500 * 1500


@torch.no_grad()
def test_a_compiled_model_has_ordinary_sites():
    (eager, ours), inputs = pair("gemma2"), batch()
    compiled = Compiled(ours)
    assert_same(*(f(**inputs)[0] * inputs["attention_mask"][..., None] for f in (compiled, eager)))
    assert [site.kernel for site in compiled.sites] == ["cpu_flash"] * 2
    assert attnpass.transformers.attention is transformers.AttentionInterface()["attnpass"]
