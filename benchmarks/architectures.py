"""Compares a tiny model of each architecture in transformers with eager: python -m benchmarks.architectures

It downloads nothing. An architecture that cannot be shrunk, or run on plain text, images or sound, is skipped.
"""

import argparse
import contextlib
import inspect
import json
import multiprocessing
import os
import signal
import warnings
from collections import Counter

os.environ["HF_HUB_OFFLINE"] = "1"  # some configs would fetch a backbone

import torch
import transformers
from tabulate import tabulate
from tqdm import tqdm
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from attnpass import compat
from tests.harness import Compiled

SECONDS, MAX_WEIGHTS = 60, 40_000_000
# The largest value that each field keeps.
SMALL = {
    2: "num_hidden_layers encoder_layers decoder_layers num_decoder_layers num_key_value_heads num_experts_per_tok",
    4: "num_attention_heads encoder_attention_heads decoder_attention_heads num_experts num_local_experts",
    8: "sliding_window n_routed_experts",
    16: "head_dim d_kv rotary_dim",
    64: "hidden_size intermediate_size moe_intermediate_size encoder_ffn_dim decoder_ffn_dim d_ff embedding_size",
}


def shrink(config):
    limits = {field: limit for limit, fields in SMALL.items() for field in fields.split()}
    for field, limit in limits.items():
        with contextlib.suppress(AttributeError, NotImplementedError):  # some are derived from others
            if type(value := getattr(config, field)) is int and value > limit:
                setattr(config, field, limit)
    if hasattr(config, "kv_lora_rank"):  # latent attention has no groups, and rotates a part of each head
        config.num_key_value_heads, config.head_dim = config.num_attention_heads, config.qk_rope_head_dim
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            shrink(part)
    return config


def inputs_for(model):
    config, takes = model.config, inspect.signature(model.forward).parameters
    vision, inputs = getattr(config, "vision_config", config), {}
    if "input_ids" in takes:
        inputs = {"input_ids": torch.randint(5, 30, (2, 24))}
        inputs["attention_mask"] = (torch.arange(24) < torch.tensor([[24], [15]])).long()
    if "pixel_values" in takes and (not inputs or hasattr(model, "logit_scale")):
        size = getattr(vision, "image_size", 224)
        inputs["pixel_values"] = torch.randn(2, 3, *([size] * 2 if isinstance(size, int) else size))
    if "input_values" in takes and not inputs:
        inputs = {"input_values": torch.randn(2, 4000)}
    if "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = torch.randint(5, 30, (2, 7))
    return inputs | ({"use_cache": False} if "use_cache" in takes else {})


def built(name, attention):
    config = shrink(transformers.AutoConfig.for_model(name))
    with torch.device("meta"):
        if transformers.AutoModel.from_config(config, attn_implementation=attention).num_parameters() > MAX_WEIGHTS:
            raise MemoryError("It stays too large.")
    return transformers.AutoModel.from_config(config, attn_implementation=attention, dtype=torch.float32).eval()


def floats(model, inputs):
    torch.manual_seed(1)
    return [x for x in compat.tree_leaves(model(**inputs)) if torch.is_tensor(x) and x.is_floating_point()]


def failure(model, inputs, wanted):
    try:
        torch.testing.assert_close(floats(model, inputs), wanted, atol=1e-3, rtol=1e-3, equal_nan=True)
    except Exception as error:
        return f"{type(error).__name__}: {error}"[:300]
    return ""


def out_of_time(*_):
    raise KeyboardInterrupt  # which no library swallows


@torch.no_grad()
def examine(name, attention):
    try:
        model = built(name, attention)
        wanted = floats(model, inputs := inputs_for(model))
    except Exception:
        return {"outcome": "skipped"}
    compiled = Compiled(model, fullgraph=False, strict=False, compiler="eager")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fault = failure(compiled, inputs, wanted)
    fault = fault or next((str(x.message) for x in caught if x.category.__name__ == "AttnpassWarning"), "")
    torch.compiler.reset()
    if fault and failure(torch.compile(model, backend="eager"), inputs, wanted):
        return {"outcome": "fails under Dynamo alone"}
    sites = [site.kernel or site.declined[-1] for site in compiled.sites]
    return {"outcome": "FAULT" if fault else "equals eager" if sites else "equals eager, no site", "fault": fault} | {
        "sites": sites
    }


def in_worker(job):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGALRM, out_of_time)
    signal.alarm(SECONDS)
    try:
        return {"name": job[0], **examine(*job)}
    except KeyboardInterrupt:
        return {"name": job[0], "outcome": f"over {SECONDS} s"}
    finally:
        signal.alarm(0)
        torch.compiler.reset()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODEL_MAPPING_NAMES))
    parser.add_argument("--attention", choices=["eager", "sdpa"], default="eager")
    parser.add_argument("--log", type=argparse.FileType("w", 1), default=os.devnull, help="one line of JSON a model")
    arguments, results = parser.parse_args(), []
    with multiprocessing.Pool(maxtasksperchild=40) as pool:
        jobs = [(name, arguments.attention) for name in arguments.names]
        for result in tqdm(pool.imap_unordered(in_worker, jobs), total=len(jobs), disable=None):
            results.append(result)
            print(json.dumps(result), file=arguments.log)
    print(tabulate(Counter(x["outcome"] for x in results).most_common(), ["outcome", "architectures"]), end="\n\n")
    sites = Counter(site for x in results for site in x.get("sites", []))
    print(tabulate(sites.most_common(), ["kernel, or why there is none", "sites"], maxcolwidths=[100, None]))
    raise SystemExit("\n".join(f"{x['name']}: {x['fault']}" for x in results if x.get("fault")) or 0)
