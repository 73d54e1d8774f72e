"""Smaller values for the fields of a config, told by their names."""

import re
from collections.abc import Callable
from typing import Any

Fields = dict[str, Any]
_DEPTH = re.compile(r"(^|_)(layers|depths?|n_layer|num_blocks|num_\w+_blocks)$|layers_per_block|num_res_blocks")
_HEADS = re.compile(r"(^|_)(heads|n_head)$")
_SHARED_HEADS = re.compile(r"key_value|kv_|num_key_heads")
_WIDTH = re.compile(r"(^|_)(hidden_size|d_model|embed_dim|n_embd|hidden_dim|model_dim)$|^dim$")
# The largest value that a field keeps.
_LIMITS = {
    r"intermediate_size|ffn_dim|ffn_hidden_size|d_ff$|d_inner|dim_feedforward|mlp_dim|ff_dim": 128,
    r"vocab_size": 1000,
    r"(num|n)_(local_|routed_)?experts$": 16,
    r"sliding_window$": 8,
    r"experts_per_tok|moe_topk|moe_k$|top_k_experts|^n_group$": 2,
    r"topk_group": 1,
    r"num_queries|mamba_chunk_size": 32,
}


def _numbers(fields: Fields, pattern: re.Pattern[str] | str) -> dict[str, int]:
    return {name: x for name, x in fields.items() if type(x) is int and x > 0 and re.search(pattern, name)}


def shallow(fields: Fields) -> Fields:
    """Two layers, or one of each kind where lists tell the layers apart."""
    changes: Fields = {}
    for name, depth in _numbers(fields, _DEPTH).items():
        lists = {key: x for key, x in fields.items() if isinstance(x, list | tuple) and len(x) == depth > 4}
        kinds = [str([x[i] for x in lists.values()]) for i in range(depth)]
        kept = sorted({*sorted(set(map(kinds.index, kinds)))[:3], depth - 1})
        changes |= {name: len(kept)} | {key: type(x)(x[i] for i in kept) for key, x in lists.items()}
    for name, x in fields.items():
        if isinstance(x, list | tuple) and _DEPTH.search(name) and not re.search("_layers$", name):
            changes[name] = type(x)(min(n, 2) if type(n) is int else n for n in x)
    return changes


def limited(fields: Fields) -> Fields:
    """Sizes on which no other depends."""
    changes = {name: min(x, most) for key, most in _LIMITS.items() for name, x in _numbers(fields, key).items()}
    tokens = {name: x for name, x in _numbers(fields, r"token_(id|index)$|pad_index").items() if x >= 1000}
    changes |= {name: 2 for name, x in fields.items() if x is None and re.search(r"experts(_per_tok)?$", name)}
    return changes | {name: 900 + x % 100 for name, x in tokens.items()}


def narrow(fields: Fields) -> Fields:
    """Four heads of the same size, and the widths that go with them."""
    heads = {name: x for name, x in _numbers(fields, _HEADS).items() if x > 4}
    count = next((x for name, x in heads.items() if not _SHARED_HEADS.search(name)), None)
    if count is None:
        return {}
    changes = {name: 2 if _SHARED_HEADS.search(name) and x < count else 4 for name, x in heads.items()}
    changes |= {name: max(x * 4 // count, 1) for name, x in heads.items() if "mamba" in name}
    changes |= {name: 2 for name, x in _numbers(fields, _SHARED_HEADS).items() if x in (3, 4) and "head" in name}
    widths = {x for x in _numbers(fields, _WIDTH).values() if x > 64}
    widths |= {count * x for x in _numbers(fields, "head_dim").values()}
    same = _numbers(fields, r"(size|dim|d_model|n_embd|channels|width)$")
    return changes | {name: x // count * 4 for name, x in same.items() if x in widths and "image" not in name}


def cramped(fields: Fields) -> Fields:
    """For configs whose width and heads do not divide."""
    changes = {name: 4 for name in _numbers(fields, _HEADS)} | {name: 512 for name in _numbers(fields, _WIDTH)}
    return changes | ({"head_dim": 128} if fields.get("head_dim", 0) is None else {})


def half_rotated(fields: Fields) -> Fields:
    """For configs whose default rotary sections cover only half of a head."""
    rope = fields.get("rope_parameters")
    return {"rope_parameters": rope | {"partial_rotary_factor": 0.5}} if isinstance(rope, dict) else {}


# From the smallest model to the one most likely to be consistent.
PLANS: list[list[Callable[[Fields], Fields]]] = [
    [shallow, limited, narrow],
    [shallow, limited],
    [shallow, limited, cramped],
    [shallow, limited, narrow, half_rotated],
    [limited, narrow],
    [shallow],
]


def sizes_named(fields: Fields, pattern: str) -> list[int]:
    return list(dict.fromkeys(_numbers(fields, pattern).values()))
