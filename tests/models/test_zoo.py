"""Real architectures equal eager, and their attention gets a kernel."""

import pytest
import torch

from tests.harness import Compiled, assert_same
from tests.zoo import CASES, comparable, eager_output

RETURN_WEIGHTS = {"bert_returns_weights_eager", "torch_multihead_padded"}
NEVER_TRACED = {"torch_encoder_causal"}  # a check on the mask's values keeps the whole module out of any graph
# Stock Inductor is itself further from eager on these than our tolerance, so there it is the reference.
ROUNDED_BY_INDUCTOR = {"ltx"}
WITH_INDUCTOR = ["llama_left_padded_sdpa", "gemma2_softcap_eager", "qwen_image_padded"]
WITH_DYNAMIC_SHAPES = ["mistral_window_left_padded_sdpa", "bloom_alibi_eager", "t5_padded_sdpa", "pixart", "nanogpt"]


def run(name, **options):
    model, inputs = CASES[name]("tiny")
    compiled = Compiled(model, fullgraph=False, strict=name not in RETURN_WEIGHTS, **options)
    with torch.no_grad():
        got, want = comparable(name, compiled(**inputs), inputs), eager_output(name, model, inputs)
        if options["compiler"] == "inductor" and name in ROUNDED_BY_INDUCTOR:
            want = comparable(name, torch.compile(model)(**inputs), inputs)
        assert_same(got, want)
    expected = set() if name in NEVER_TRACED else {None} if name in RETURN_WEIGHTS else {"cpu_flash"}
    assert {site.kernel for site in compiled.sites} == expected


def usually(quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in CASES]


@pytest.mark.parametrize("name", CASES)
def test_rewritten_graph(name):
    run(name, compiler="eager")


@pytest.mark.parametrize("name", usually(WITH_INDUCTOR))
def test_with_inductor(name):
    run(name, compiler="inductor")


@pytest.mark.parametrize("name", usually(WITH_DYNAMIC_SHAPES))
def test_with_dynamic_shapes(name):
    run(name, compiler="eager", dynamic=True)
