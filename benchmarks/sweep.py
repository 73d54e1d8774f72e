"""One call on random shapes like those of real models: python -m benchmarks.sweep --seed 1

A shape's limit is the longer of two times: its products over visible scores at the multiply-add peak, and one pass over
its operands at the speed at which this machine reads that many bytes. Repeated calls find small operands in the caches,
so `--cold` takes turns among enough copies to make them come from main memory, as a model's key-value cache does.
"""

import argparse
import itertools
import math
import random
import statistics
from dataclasses import dataclass

import torch
from tabulate import tabulate
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa
from tqdm import tqdm

from benchmarks.onnx_runtime import multi_head_attention
from benchmarks.peak import peak_gflops
from benchmarks.timing import compiled, race

# kind: the ranges of the queries and of the keys; without the second they are equal
KINDS = {
    "decode": ((1, 1), (256, 32768)),
    "few queries": ((2, 32), (256, 8192)),
    "short": ((8, 128), None),
    "long": ((128, 4096), None),
    "cross": ((64, 32768), (1, 512)),
}
COLD_BYTES = 512 << 20


@dataclass(frozen=True)
class Shape:
    kind: str
    batch: int
    kv_heads: int
    group: int
    queries: int
    keys: int
    size: int
    dtype: torch.dtype
    extra: str
    trains: bool

    @classmethod
    def drawn(cls, rng, kind):
        def length(bounds):
            return round(math.exp(rng.uniform(*map(math.log, bounds))))

        queries = length(KINDS[kind][0])
        keys = length(KINDS[kind][1]) if KINDS[kind][1] else queries
        size, kv_heads = rng.choice([32, 64, 64, 64, 80, 128, 128, 256, 512]), rng.choice([1, 2, 4, 8, 12])
        group = rng.choice([1, 1, 3, 4, 8] if queries < 33 <= keys else [1, 1, 1, 4])
        trains = rng.random() < 0.3
        extra = rng.choice(["", "", "", "bias", *["causal"] * 2 * (queries == keys), *["dropout"] * 2 * trains])
        # A batch that makes the call a few milliseconds or more, as in a model.
        cost = kv_heads * size * (group * queries * keys + 16 * (keys + group * queries))
        batch = max(1, min(1024, round(rng.choice([1e8, 4e8]) / cost)))
        dtype = rng.choice([torch.float32] * 3 + [torch.bfloat16, torch.float16])
        shape = cls(kind, batch, kv_heads, group, queries, keys, size, dtype, extra, trains)
        return shape if cost < 4e9 else cls.drawn(rng, kind)

    def __str__(self):
        sizes = (
            f"{self.batch} x {self.kv_heads * self.group}/{self.kv_heads} x {self.queries} x {self.keys} x {self.size}"
        )
        return " ".join(filter(None, [sizes, str(self.dtype)[6:], self.extra, "training" * self.trains]))

    def tensors(self):
        """A cache has each head's tokens together, and projections leave the heads of a token together."""

        def heads(count, length, is_cache=False):
            x = torch.randn(self.batch, length, count, self.size, dtype=self.dtype).transpose(1, 2)
            return (x.contiguous() if is_cache else x).requires_grad_(self.trains)

        count, is_cache = self.kv_heads * self.group, self.kind in ("decode", "few queries")
        bias = torch.randn(1, count, self.queries, self.keys, dtype=self.dtype) if self.extra == "bias" else None
        return heads(count, self.queries), *(heads(self.kv_heads, self.keys, is_cache) for _ in range(2)), bias

    def attend(self, q, k, v, bias):
        return sdpa(q, k, v, bias, 0.1 * (self.extra == "dropout"), self.extra == "causal", enable_gqa=self.group > 1)

    def by_flex(self, bias):
        causal = self.extra == "causal"
        blocks = create_block_mask(lambda b, h, i, j: j <= i, 1, 1, self.queries, self.keys, "cpu") if causal else None
        add = None if bias is None else lambda score, b, h, i, j: score + bias[0, h, i, j]
        attend = compiled(flex_attention, "inductor")
        return lambda q, k, v, _: attend(q, k, v, add, blocks, enable_gqa=self.group > 1)

    def step(self, attend, tensors):
        with torch.set_grad_enabled(self.trains):
            out = attend(*tensors)
            return torch.autograd.grad(out, tensors[:3], tensors[0].detach()) if self.trains else out

    def limit(self, copies, gflops):
        """In milliseconds. Backward has five products to forward's two, and writes as much as it reads."""
        scores = self.batch * self.kv_heads * self.group * self.queries * self.keys / (1 + (self.extra == "causal"))
        memory = torch.ones(len(copies) * _bytes(copies[0]) // 4)
        reading = race({"read": memory.sum}, seconds=0.1)["read"] / len(copies) * (1 + 2 * self.trains)
        return max(reading, scores * self.size * (14 if self.trains else 4) / gflops / 1e6)


def _bytes(tensors):
    """With the output, which is as large as Q."""
    return sum(x.nbytes for x in (tensors[0], *tensors) if x is not None)


def _copied(tensors):
    return [None if x is None else x.detach().clone().requires_grad_(x.requires_grad) for x in tensors]


def _in_turn(shape, attend, copies):
    turns = itertools.cycle(copies)
    return lambda: shape.step(attend, next(turns))


def sweep(seed=0, count=40, compiler=None, kinds=tuple(KINDS), flex=False, cold=False):
    """Batch x heads/key heads x queries x keys x head size. The best rival is SDPA, ONNX Runtime or FlexAttention."""
    rng, gflops, rows = random.Random(seed), peak_gflops(), []
    for number in range(count):
        shape = Shape.drawn(rng, kinds[number % len(kinds)])
        tensors, ours = shape.tensors(), compiled(shape.attend, "attnpass", options={"compiler": compiler})
        copies = [tensors, *(_copied(tensors) for _ in range(cold * COLD_BYTES // _bytes(tensors)))]
        calls = {x: _in_turn(shape, f, copies) for x, f in (("SDPA", shape.attend), ("ours", ours))}
        if (
            shape.dtype == torch.float32
            and shape.queries == shape.keys
            and not (shape.extra or shape.trains or shape.group > 1)
        ):
            calls["ONNX Runtime"] = multi_head_attention(
                shape.kv_heads, *(x.transpose(1, 2).flatten(2) for x in tensors[:3])
            )
        if flex and not shape.trains:  # on a CPU it has no backward pass
            calls["flex"] = _in_turn(shape, shape.by_flex(tensors[3]), copies)
        times = race(calls, seconds=0.5)
        taken = times.pop("ours")
        rows.append((shape.limit(copies, gflops) / taken, times["SDPA"] / taken, min(times.values()) / taken))
        yield _row(shape.kind, str(shape), taken, rows[-1])
    yield _row("geometric mean", "", "", map(statistics.geometric_mean, zip(*rows, strict=True)))
    yield _row("worst", "", "", map(min, zip(*rows, strict=True)))


def _row(kind, shape, taken, ratios):
    limit, against_sdpa, against_best = ratios
    figures = {
        "of the limit": f"{limit:.0%}",
        "against SDPA": f"{against_sdpa:.2f}x",
        "against the best": f"{against_best:.2f}x",
    }
    return {"kind": kind, "shape": shape, "attnpass ms": taken, **figures}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=40)
    parser.add_argument("--compiler", help="eager compiles faster, and runs the same kernel")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--flex", action="store_true", help="also time FlexAttention, which is slow to compile")
    parser.add_argument("--cold", action="store_true", help="keep the operands out of the caches")
    arguments = parser.parse_args()
    table = list(tqdm(sweep(**vars(arguments)), total=arguments.count + 2, leave=False, disable=None))
    print(tabulate([*sorted(table[:-2], key=lambda row: row["kind"]), *table[-2:]], headers="keys", floatfmt=".1f"))
