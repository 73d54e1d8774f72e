"""Writes a random attention program from a seed, and makes inputs for it."""

import random
import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import flex_attention

from tests.fuzz.habits import HABITS, plain
from tests.fuzz.masks import FILLS, MaskWriter

ARGUMENTS = "q, k, v, pad, ids, order, offset, dense, bias, temperature, sinks, stamps, limit"
PRODUCTS = [
    "q @ k.transpose(-1, -2)",
    "torch.matmul(q * 0.5, k.mT)",
    "torch.einsum('bhqd,bhkd->bhqk', q, k)",
    "torch.einsum('bqhd,bkhd->bhqk', q.transpose(1, 2), k.transpose(1, 2))",
    "torch.einsum('...kd,...qd->...kq', k, q).mT",
    "(k @ q.mT).permute(0, 1, 3, 2)",
    "torch.bmm(q.reshape(B * H, L, -1), k.reshape(B * H, S, -1).mT).view(B, H, L, S)",
    "torch.baddbmm(bias[:, :, :1].flatten(0, 1), q.flatten(0, 1), k.flatten(0, 1).mT, beta=0.5, alpha=0.3)"
    ".view(B, H, L, S)",
    "(q.reshape(B, -1, G * L, q.size(-1)) @ k[:, ::G].mT).view(B, H, L, S)",
    "torch.einsum('bhgqd,bhkd->bhgqk', q.unflatten(1, (-1, G)), k[:, ::G]).flatten(1, 2)",
]
SCALINGS = ["s = s * 0.25", "s = s / 3", "s = s / temperature", "s = s * (sinks.abs() + 0.5)", "s = -s * -0.5"]
WIDER_STEPS = [
    "s = s.double()",
    "s = s + (1.7e8 + 0.1 * j.double())",
    "s = s + bias.double()",
    "s = s + (j > i).double() * -1e9",
    "s = s.double().masked_fill(j > i - 2, torch.finfo(torch.float64).min)",
    "s = s.float() * 1e-5 / (temperature.float() * 1e-5)",
    "s = s.float() + (bias.float() + 300)",
]
SOFTMAXES = [
    "s.softmax(-1)",
    "F.softmax(s, dim=3, dtype=torch.promote_types(dtype, torch.float32))",
    "torch.softmax(s.reshape(B * H, L, S), 2).view(B, H, L, S)",
    "s.mT.softmax(-2).mT",
    "s.softmax(-1, dtype=torch.float64)",
    "F.dropout(s.softmax(-1), 0.3, training=False)",
    "(s - s.amax(-1, keepdim=True).detach()).softmax(-1)",
    "torch.cat([s, sinks.to(s.dtype).expand(B, H, L, 1)], -1).softmax(-1)[..., :-1]",
]
MIXES = [
    "w @ v",
    "torch.einsum('bhqk,bhkd->bqhd', w, v)",
    "(v.mT @ w.mT).view(B, H, -1)",
    "torch.bmm(w.reshape(B * H, L, S), v.reshape(B * H, S, -1)).view(B, -1)",
    "w.reshape(B, -1, G * L, S) @ v[:, ::G]",
]
SCORE_MODS = [
    "s",
    "s + (y - x) * 0.05 * (h + 1)",
    "torch.tanh(s / 3) * 3",
    "s + (1.7e8 + 0.1 * y.double())",
    "torch.where((stamps[b, x] - stamps[b, y]).abs() < 9, s, float('-inf'))",
    "s * temperature + bias[b, h, x, y]",
    "torch.where((x + 2 >= y) | (pad[b, y] == 0), s, float('-inf'))",
    "torch.where(ids[b, x] == ids[b, y], s + 1, s - (x - y).abs() * 0.1)",
    "torch.where(dense[b, h, x, y], s * 0.5, -1e4)",
]


@dataclass
class Program:
    source: str
    dtype: torch.dtype
    kernel: str
    dynamic: bool
    gradients: bool
    rng: random.Random
    heads: int
    group: int
    habit: Callable = plain

    def function(self):
        scope = {"torch": torch, "F": F, "flex_attention": flex_attention}
        exec(self.source, scope)
        return scope["attend"]

    def calls(self):
        """Two calls with other values; if the program is dynamic, with other sizes too."""
        rng = self.rng
        batch, size, value_size = rng.choice([1, 2, 3]), rng.choice([4, 8, 13, 32]), rng.choice([None, None, 5, 24])
        lengths = [1, 3, 9, 17, 63, 64, 65, 100, 130, 200]
        queries, keys = rng.choice(lengths), rng.choice(lengths[1:])
        keys = queries if queries > 1 and rng.random() < 0.5 else keys
        for grown in (0, 7 * self.dynamic):
            yield self._inputs(batch, queries + grown * (queries > 1), keys + grown, size, value_size or size)

    def _inputs(self, batch, queries, keys, size, value_size):
        torch.manual_seed(self.rng.getrandbits(32))

        def floats(*shape):
            return (torch.randn(shape) * 0.5).to(self.dtype).requires_grad_(self.gradients)

        kv_heads, longest = self.heads // self.group, max(queries, keys)
        pad = torch.arange(keys) < torch.randint(0, keys + 1, (batch, 1))
        return (
            floats(batch, self.heads, queries, size),
            floats(batch, keys, kv_heads, size).transpose(1, 2),
            floats(batch, kv_heads, keys, value_size),
            (pad if self.rng.random() < 0.6 else torch.rand(batch, keys) < 0.7).long(),
            (torch.rand(batch, longest) < 0.08).cumsum(-1),
            torch.randperm(keys),
            torch.randint(-3, 40, ()),
            torch.rand(batch, self.heads, queries, keys) < self.rng.choice([0.05, 0.5, 1.0]),
            floats(batch, self.heads, queries, keys),
            torch.tensor(self.rng.choice([2.0, 0.7, -3.0]), dtype=self.dtype),
            floats(self.heads, 1, 1),
            self._stamps(batch, longest),
            self.rng.choice([5, 40, sys.maxsize, sys.maxsize - 3]),
        )

    def _stamps(self, *shape):
        """Ordinary int64 data: positions, times in nanoseconds, values at both ends of the range, or hashes."""
        start = self.rng.choice([0, 0, 1_700_000_000 * 10**9, sys.maxsize - 20, -sys.maxsize - 1])
        stamps = torch.randint(0, 3, shape).cumsum(-1) + start
        sentinels = torch.tensor([-sys.maxsize - 1, sys.maxsize, -1, 0])[torch.randint(4, shape)]
        hashes = torch.randint(-sys.maxsize - 1, sys.maxsize, shape)
        return self.rng.choice([stamps, stamps.where(torch.rand(shape) < 0.8, sentinels), hashes])


def write_program(seed):
    rng = random.Random(seed)
    dtype = rng.choice([torch.float32] * 5 + [torch.float64, torch.bfloat16, torch.float16])
    heads, group = rng.choice([(1, 1), (2, 1), (3, 1), (4, 2), (3, 3)])
    lines = [
        f"(B, H, L, _), S, G, dtype = q.shape, k.size(2), {group}, q.dtype",
        "i, j = torch.arange(L)[:, None], torch.arange(S)",
    ]
    fills = [fill for fill in FILLS if dtype != torch.float16 or fill != "-1e9"]
    fills = [fill.replace("(dtype)", "(torch.float32)") if dtype == torch.float64 else fill for fill in fills]
    spelling = rng.choices([_sdpa, _manual, _flex], [10, 10, 1])[0]
    spelling(rng, lines, MaskWriter(rng, lines), fills)
    source = f"def attend({ARGUMENTS}):\n" + "".join(f"    {line}\n" for line in lines)
    kernel = rng.choice(["cpu_flash"] * 4 + ["sliced_sdpa"] * 2 + ["sdpa"])
    gradients = spelling is not _flex and rng.random() < 0.5
    habit = rng.choice(HABITS) if gradients else plain
    return Program(source, dtype, kernel, rng.random() < 0.12, gradients, rng, heads, group, habit)


def _repeat_heads(rng, lines):
    repeat = rng.choice(["x.repeat_interleave(G, 1)", "x[:, :, None].expand(-1, -1, G, -1, -1).flatten(1, 2)"])
    lines.append(f"k, v = ({repeat} for x in (k, v))")


def _sdpa(rng, lines, masks, fills):
    native_gqa = rng.random() < 0.4
    if not native_gqa:
        _repeat_heads(rng, lines)
    mask = masks.boolean() if rng.random() < 0.5 else masks.additive(rng.choice(fills))
    lines.append(f"mask = {mask}.view((1,) * (4 - {mask}.dim()) + {mask}.shape)")
    scale = rng.choice([None, 0.7, -0.2])
    lines.append(f"return F.scaled_dot_product_attention(q, k, v, mask, scale={scale}, enable_gqa={native_gqa})")


def _manual(rng, lines, masks, fills):
    _repeat_heads(rng, lines)
    lines.append(f"s = {rng.choice(PRODUCTS)}")
    fill = rng.choice(fills)
    steps = [
        lambda: rng.choice(SCALINGS),
        lambda: "s = torch.tanh(s / 2) * 2",
        lambda: rng.choice(["s = s + bias", "s = bias[:1, :, :1] + s", "s = s - (i - j).abs().to(dtype) * 0.125"]),
        lambda: "s = s.to(torch.promote_types(dtype, torch.float32))",
        lambda: rng.choice(WIDER_STEPS),
        lambda: f"s = s + {masks.additive(fill)}",
        lambda: f"s += {masks.additive(rng.choice(fills))}",
        lambda: f"s = s.masked_fill(~{masks.boolean()}, {fill})",
        lambda: f"s.masked_fill_({masks.boolean()}, {rng.choice([*fills, '-5.0'])})",
        lambda: f"s = torch.where({masks.boolean()}, s, {fill})",
    ]
    chosen = rng.sample(range(len(steps)), rng.randint(0, 3))
    for step in chosen if rng.random() < 0.3 else sorted(chosen):
        lines.append(steps[step]())
    lines += [f"w = ({rng.choice(SOFTMAXES)}).to(dtype)", f"return {rng.choice(MIXES)}"]


def _flex(rng, lines, masks, fills):
    lines.append(f"mod = lambda s, b, h, x, y: {rng.choice(SCORE_MODS)}")
    lines.append(f"return flex_attention(q, k, v, mod, enable_gqa=True, return_lse={rng.random() < 0.5})")
