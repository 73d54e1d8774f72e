"""Pretrained models at their real size and usual lengths, called as their users call them."""

import copy
import functools

import torch
import transformers

from benchmarks.padding import MINI_LM, batch
from benchmarks.timing import race, ratio

SMOL_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _encode(model, ids, mask):
    return model(input_ids=ids, attention_mask=mask)


def _generate(model, ids, mask):
    settings = {"max_new_tokens": 32, "min_new_tokens": 32, "do_sample": False, "cache_implementation": "static"}
    return model.generate(input_ids=ids, attention_mask=mask, **settings)


def _train(model, ids, mask):
    with torch.enable_grad():
        model.train()(input_ids=ids, attention_mask=mask, labels=ids, use_cache=False).loss.backward()
    model.zero_grad()


# name: (checkpoint, class, call, batch, tokens, share of padding)
CASES = {
    "all-MiniLM-L6-v2, 32 x 32, all positions": (MINI_LM, transformers.AutoModel, _encode, 32, 32, 0.3),
    "ms-marco-MiniLM-L6-v2 reranks 16 x 192, 40% padding": (
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        transformers.AutoModelForSequenceClassification,
        _encode,
        16,
        192,
        0.4,
    ),
    "SmolLM2-135M generates 2 x 32 tokens after 256": (
        SMOL_LM,
        transformers.AutoModelForCausalLM,
        _generate,
        2,
        256,
        0,
    ),
    "distilgpt2 trains on 2 x 512": ("distilbert/distilgpt2", transformers.AutoModelForCausalLM, _train, 2, 512, 0),
}


def pretrained():
    """float32, default options, through `model.compile`."""
    for name, (checkpoint, kind, call, *shape) in CASES.items():
        torch.compiler.reset()
        models = {"eager": kind.from_pretrained(checkpoint, dtype=torch.float32).eval()}
        for label, backend in (("Inductor", "inductor"), ("attnpass", "attnpass")):
            models[label] = copy.deepcopy(models["eager"])
            models[label].compile(backend=backend)
        inputs = batch(*shape)
        times = race({label: functools.partial(call, model, *inputs) for label, model in models.items()})
        stock = min(times["eager"], times["Inductor"])
        yield {"case": name, **{f"{x} ms": t for x, t in times.items()}, "speed-up": ratio(stock, times["attnpass"])}
