"""Random token-wise models with mixing ops planted in them: python -m tests.fuzz.token_models --programs 300"""

import argparse
import collections
import random

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from attnpass.passes.tokens import ops
from tests.harness import Compiled, with_gradients

WIDTH = 8
TOKENWISE = [
    "x = x + F.gelu(F.linear(x, w[0]))",
    "x = F.layer_norm(x @ w[1], (8,), w[0, 0])",
    "x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3)",
    "x = torch.addmm(w[0, 1], x.reshape(-1, 8), w[2]).view(B, T, 8).tanh()",
    "a, b = F.linear(x, w[:2].flatten(0, 1)).chunk(2, -1); x = x + a * b.sigmoid()",
    "x = x * torch.arange(T)[:, None].cos() + torch.cat([-x[..., 4:], x[..., :4]], -1)",
    "x = x + w[2, :B, None]",
    "x = F.linear(x.transpose(0, 1).contiguous(), w[1]).transpose(0, 1)",
    "y = F.linear(x, w[2]); y += x; x = F.relu(y, inplace=True)",
    "x = torch.stack([x, x.softmax(-1)], 2).sum(2)",
    "x = x * real[..., None]",
    "x = x + F.embedding(real.long().cumsum(1) % 8, w[0])",
    "x = torch.einsum('btd,de->bte', x, w[1]) / T",
]
MIXING = [
    "x = F.conv1d(x.mT, w[:3].permute(1, 2, 0), padding=1).mT",
    "x = x + x.roll(1, 1)",
    "x = x + F.pad(x[:, :-1], (0, 0, 1, 0))",
    "x = x - x.mean(1, keepdim=True)",
    "x = x + x.mean(0)",
    "x = F.batch_norm(x.flatten(0, 1), None, None, training=True).view_as(x)",
    "x = x * (x[..., :1].softmax(1).cumsum(1) < 0.7)",
    "x = x.mT.reshape(B, T, 8)",
    "x = x + x[:, :1]",
    "x = x + x.flip(1)",
    "x = F.layer_norm(x, x.shape[1:])",
    "x = x.clone(); x[:, 0] += x[:, -1]",
    "x = x + (x @ x.mT).tanh() @ x / T",
]
MASKS = ["real[:, None, None]", "real[:, None, None] & (j <= i)", "real[:, None, None] & ((i - j).abs() < 3)", "j <= i"]
ATTENTIONS = [
    "F.scaled_dot_product_attention(q, k, v, keep)",
    "F.scaled_dot_product_attention(q, k, v, torch.where(keep, 0, torch.finfo().min))",
    "(q @ k.mT).masked_fill(~keep, torch.finfo().min).softmax(-1) @ v",
    "(q @ k.mT + w[0, 0][(i - j).abs().clamp(max=7)] + torch.where(keep, 0, torch.finfo().min)).softmax(-1) @ v",
    "(q @ k.mT + torch.where(keep, 0, -5.0)).softmax(-1) @ v",
    "(q @ k.mT).masked_fill(~keep, -1e9).softmax(-1) @ v",
]
READERS = [
    "x[:, 0]",
    "x[:, -1:]",
    "x[torch.arange(B), real.sum(1) - 1]",
    "x.gather(1, (real.sum(1) // 2)[:, None, None].expand(-1, 1, 8))",
    "(x * real[..., None]).sum(1) / real.sum(1, keepdim=True).clamp(min=1)",
    "x.masked_fill(~real[..., None], -9).amax(1)",
    "torch.where(real[..., None], x, 0).sum(1)",
    "F.cross_entropy(x[:, :-1].reshape(-1, 8), torch.where(real, 3, -100)[:, 1:].flatten(), reduction='sum')",
    "x.mean(1)",
    "x",
]


def write_model(rng):
    lines = ["B, T, _ = x.shape", "i, j = torch.arange(T)[:, None], torch.arange(T)"]
    for _ in range(rng.randint(1, 3)):
        lines += [
            *rng.sample(TOKENWISE, rng.randint(0, 2)),
            *rng.sample(MIXING, rng.random() < 0.2),
            "q, k, v = F.linear(x, w.flatten(0, 1)).view(B, T, 3, 2, 4).permute(2, 0, 3, 1, 4)",
            f"keep = {rng.choice(MASKS)}",
            f"x = x + ({rng.choice(ATTENTIONS)}).transpose(1, 2).flatten(2)",
        ]
    lines += [*rng.sample(MIXING, rng.random() < 0.15), *rng.sample(TOKENWISE, 2)]
    lines.append(f"return {', '.join(rng.sample(READERS, rng.choice([1, 1, 2])))},")
    return "def model(x, w, real):\n" + "".join(f"    {line}\n" for line in lines)


def paddings(rng, batch, length):
    """Right and left padding, holes, none, and a sequence of nothing else."""
    right = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
    empty = right.clone()
    empty[rng.randrange(batch)] = False
    return [right, right.flip(1), torch.rand(batch, length) < 0.5, torch.ones_like(right), empty]


def run_seed(seed, compiler="eager"):
    """Compares with eager, and returns whether tokens were packed."""
    rng, namespace = random.Random(seed), {"torch": torch, "F": F}
    torch.manual_seed(seed)
    torch.compiler.reset()
    exec(source := write_model(rng), namespace)
    batch, length, opts_in = rng.choice([1, 2, 3, 8]), rng.choice([5, 8, 12]), rng.random() < 0.3
    x, w = torch.randn(batch, length, WIDTH), torch.randn(3, WIDTH, WIDTH) / 3
    inputs = [tensor.requires_grad_(seed % 2 == 0) for tensor in (x, w)]
    passes = ["default", "skip_padded_tokens"][: 1 + opts_in]
    compiled = Compiled(namespace["model"], dynamic=rng.random() < 0.2, compiler=compiler, passes=passes, strict=False)

    def on_real_tokens(model):
        def run(x, w, real):
            results = model(x, w, real)
            return [y * real[..., None] if opts_in and y.shape == x.shape else y for y in results]

        return run

    for real in paddings(rng, batch, length):
        got, want = (with_gradients(on_real_tokens(f), *inputs, real) for f in (compiled, namespace["model"]))
        for ours, eagers in zip(tree_leaves(got), tree_leaves(want), strict=True):
            assert (ours - eagers).abs().max() <= 1e-3 * max(1, eagers.abs().max()), f"seed {seed}\n{source}"
    assert len(compiled.graphs) == 1, f"seed {seed} recompiled"
    return compiled.count(ops.list_rows) > 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=300)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--compiler", default="eager")
    arguments, outcomes = parser.parse_args(), collections.Counter()
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.programs):
        try:
            outcomes["packed" if run_seed(seed, arguments.compiler) else "not packed"] += 1
        except Exception as error:
            outcomes["FAILED"] += 1
            print(f"seed {seed}: {error!r:.1500}", flush=True)
    print(dict(outcomes))
    raise SystemExit(bool(outcomes["FAILED"]))
