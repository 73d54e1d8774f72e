"""Whole models at their published size on a CUDA device, with default options: python -m benchmarks.cuda_models

The weights are random, which changes no timing and needs no download. All cases together need 80 GB.
"""

import collections
import functools

import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from attnpass import Report
from attnpass.backend import Backend
from benchmarks import on_gpu
from benchmarks.timing import compiled, ratio

DEVICE = "cuda"


def _sizes(layers, width, inner, heads, **more):
    return dict(num_hidden_layers=layers, hidden_size=width, intermediate_size=inner, num_attention_heads=heads, **more)


BERT, MINI_LM = ("bert", {}), ("bert", _sizes(6, 384, 1536, 12))
TINY_LLAMA = "llama", _sizes(22, 2048, 5632, 32, num_key_value_heads=4)
LLAMA = "llama", _sizes(16, 2048, 8192, 32, num_key_value_heads=8, vocab_size=128256, max_position_embeddings=8192)


def _padded(batch, length, left=False):
    """Lengths from an eighth to all of it."""
    mask = torch.arange(length) < torch.linspace(length // 8, length, batch)[:, None]
    return {"input_ids": torch.randint(1000, 9000, (batch, length)), "attention_mask": mask.long().flip([1] * left)}


def _packed(length):
    lengths = torch.randint(100, 2000, (length // 100,)).tolist()
    positions = torch.cat([torch.arange(count) for count in lengths])[None, :length]
    ids = torch.randint(1000, 9000, (1, length))
    return {"input_ids": ids, "labels": ids, "position_ids": positions, "use_cache": False}


def _prompt(length):
    return {"input_ids": torch.randint(1000, 9000, (1, length)), "logits_to_keep": 1, "use_cache": False}


def _infer(model, backend, inputs):
    run = _compiled(model, backend)
    return torch.no_grad()(lambda: run(**inputs)[0])


def _train(model, backend, inputs):
    run = _compiled(model.train(), backend)

    def step():
        loss = run(**inputs).loss
        loss.backward()
        model.zero_grad()
        return loss.detach()

    return step


def _generate(model, backend, inputs):
    """`generate` compiles its decoding step by itself, once for each model, and with a copy of the backend."""
    twin = type(model).from_pretrained(None, config=model.config, state_dict=model.state_dict(), device_map=DEVICE)
    settings = {"max_new_tokens": 64, "min_new_tokens": 64, "do_sample": False, "pad_token_id": 0}
    if backend is not None:
        settings |= {"cache_implementation": "static", "compile_config": transformers.CompileConfig(backend=backend)}
    return lambda: twin.generate(**inputs, **settings)


def _compiled(model, backend):
    return model if backend is None else compiled(model, backend)


_CLASSIFY = AutoModelForSequenceClassification
# name: (architecture and sizes, class, call, inputs, further settings)
CASES = {
    "TinyLlama-1.1B trains on 16k packed tokens": (
        TINY_LLAMA,
        AutoModelForCausalLM,
        _train,
        lambda: _packed(16384),
        {},
    ),
    "Mistral-7B reads 16k tokens": (("mistral", {}), AutoModelForCausalLM, _infer, lambda: _prompt(16384), {}),
    "Gemma-2-2B reads 8k tokens, with its softcap": (
        ("gemma2", {}),
        AutoModelForCausalLM,
        _infer,
        lambda: _prompt(8192),
        {"attn_implementation": "eager"},
    ),
    "Llama-3.2-1B generates 8 x 64 tokens after up to 2k": (
        LLAMA,
        AutoModelForCausalLM,
        _generate,
        lambda: _padded(8, 2048, left=True),
        {},
    ),
    "ModernBERT-base encodes 8 x 4096": (("modernbert", {}), AutoModel, _infer, lambda: _padded(8, 4096), {}),
    "bert-base classifies 64 x 512": (BERT, _CLASSIFY, _infer, lambda: _padded(64, 512), {}),
    "bert-base classifies 32 x 256 in float32": (
        BERT,
        _CLASSIFY,
        _infer,
        lambda: _padded(32, 256),
        {"dtype": torch.float32},
    ),
    "bert-base trains on 32 x 512": (
        BERT,
        _CLASSIFY,
        _train,
        lambda: _padded(32, 512) | {"labels": torch.randint(2, (32,))},
        {},
    ),
    "bert-base classifies 8 x 128": (BERT, _CLASSIFY, _infer, lambda: _padded(8, 128), {}),
    "MiniLM encodes 32 x 128": (MINI_LM, AutoModel, _infer, lambda: _padded(32, 128), {}),
}


def _alone(run):
    torch.cuda.empty_cache()
    return run()


def case(name):
    (architecture, sizes), kind, call, make_inputs, settings = CASES[name]
    torch.manual_seed(0)
    inputs = {key: x.to(DEVICE) if torch.is_tensor(x) else x for key, x in make_inputs().items()}
    with torch.device(DEVICE):
        config = transformers.AutoConfig.for_model(architecture, **sizes)
        model = kind.from_config(config, **{"dtype": torch.bfloat16} | settings).eval()
    report = Report()
    backends = {"eager": None, "Inductor": "inductor", "attnpass": Backend(report)}
    calls = {label: call(model, backend, inputs) for label, backend in backends.items()}
    for label in ("attnpass", "Inductor"):
        calls[label]()
        torch.cuda.empty_cache()
    yield
    want, *others = (_alone(run).float() for run in calls.values())
    errors = " / ".join(f"{(x - want).norm() / want.norm():.1g}" for x in others)
    times = on_gpu.milliseconds(calls)
    kernels = collections.Counter(site.kernel for site in report.sites)
    yield {
        "case": name,
        "kernels": ", ".join(f"{count} {kernel}" for kernel, count in kernels.items()),
        **{f"{label} ms": taken for label, taken in times.items()},
        "speed-up": ratio(min(times["eager"], times["Inductor"]), times["attnpass"]),
        "distance from eager: Inductor / attnpass": errors,
    }


if __name__ == "__main__":
    parser = on_gpu.parser_for(__doc__)
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="cases with this in their name")
    given = parser.parse_args()
    names = [name for name in CASES if any(text in name for text in given.only)]
    on_gpu.run([functools.partial(case, name) for name in names], given.processes)
