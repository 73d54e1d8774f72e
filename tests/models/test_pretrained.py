"""Pretrained models, which are downloaded from huggingface.co."""

import pytest
import torch
from torch._dynamo.utils import counters
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, CompileConfig

from tests.harness import Compiled, assert_same

pytestmark = pytest.mark.slow
TEXTS = ["The capital of France is", "Once upon a time, in a small village by the sea, there lived"]


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
@pytest.mark.parametrize("route", ["dynamic", "static", "CompileConfig"])
def test_generate_gives_eagers_tokens_with_no_more_graphs(name, route):
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    arguments = dict(tokenizer(TEXTS, padding=True, return_tensors="pt"), max_new_tokens=12, do_sample=False)
    arguments["cache_implementation"] = "dynamic" if route == "dynamic" else "static"

    def generate(backend=None, **options):
        torch.compiler.reset()
        counters.clear()
        model, more = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), {}
        if backend and route == "CompileConfig":
            more["compile_config"] = CompileConfig(backend=backend, mode=None, **options)
            more["compile_config"]._compile_all_devices = True  # otherwise transformers skips the CPU
        elif backend:
            model.forward = torch.compile(model.forward, backend=backend, **options)
        return model.generate(**arguments, **more), counters["stats"]["unique_graphs"]

    # Inductor adds guards and never removes one, so it needs at least as many graphs as this baseline.
    want, (_, stock_graphs) = generate()[0], generate("eager")
    compiler = "inductor" if "gpt2" in name else "aot_eager"
    got, graphs = generate("attnpass", options={"strict": True, "compiler": compiler})
    assert torch.equal(got, want)
    assert 0 < graphs <= stock_graphs


@torch.no_grad()
def test_sentence_embeddings():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, inputs = (
        AutoModel.from_pretrained(name),
        AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt"),
    )
    compiled = Compiled(model, compiler="inductor")
    assert_same(compiled(**inputs).last_hidden_state, model(**inputs).last_hidden_state)
    assert [site.kernel for site in compiled.sites] == ["cpu_flash"] * 6
