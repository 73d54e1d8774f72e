"""One attention call with 8 heads of 64, whose mask arrives as a dense tensor."""

import itertools

import torch
from torch.nn.attention.flex_attention import create_block_mask, create_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa

from benchmarks.onnx_runtime import multi_head_attention
from benchmarks.peak import peak_gflops
from benchmarks.timing import compiled, race, ratio

HEADS, SIZE = 8, 64
REGULAR = {
    "all ones": lambda b, h, q, k: k >= 0,
    "causal": lambda b, h, q, k: k <= q,
    "causal window of 256": lambda b, h, q, k: (k <= q) & (q - k < 256),
    "8 packed causal documents": lambda b, h, q, k: (k <= q) & (q // 512 == k // 512),
    "2000 of 4096 keys": lambda b, h, q, k: k < 2000,
}


def neighbourhood(b, h, q, k):
    return ((q // 32).clamp(3, 28) - k // 32).abs().le(3) & ((q % 32).clamp(3, 28) - k % 32).abs().le(3)


def block_diffusion(b, h, q, k):
    """Noisy tokens, then their clean copies, in blocks of 16."""
    q_block, k_block, q_clean, k_clean = q % 512 // 16, k % 512 // 16, q >= 512, k >= 512
    return ((q_block == k_block) & (q_clean == k_clean)) | (k_clean & (q_block > k_block))


IRREGULAR = {
    "7 x 7 neighbourhood on 32 x 32": neighbourhood,
    "window ±256, dilation 2": lambda b, h, q, k: ((q - k).abs() <= 256) & ((q - k) % 2 == 0),
    "block diffusion": block_diffusion,
    "50% random": None,
}


def attend(q, k, v, mask):
    return sdpa(q, k, v, mask)


def inputs(length, **options):
    return [torch.randn(1, HEADS, length, SIZE, **options) for _ in range(3)]


def dense(mask_mod, length):
    if mask_mod is None:
        return torch.rand(1, 1, length, length) < 0.5
    return create_mask(mask_mod, 1, 1, length, length, device="cpu").contiguous()


def _forward_times(mask_mod, dtype):
    qkv, mask = inputs(4096, dtype=dtype), dense(mask_mod, 4096)
    blocks = create_block_mask(mask_mod, None, None, 4096, 4096, device="cpu")
    ours, stock, flex = compiled(attend, "attnpass"), compiled(attend, "inductor"), compiled(flex_attention, "inductor")
    rivals = {
        "Inductor ms": lambda: stock(*qkv, mask),
        "FlexAttention ms": lambda: flex(*qkv, block_mask=blocks),
        "attnpass ms": lambda: ours(*qkv, mask),
    }
    return race(rivals), 4 * HEADS * SIZE * int(mask.sum())


def float32():
    """The five masks at 4096 tokens. FlexAttention has its BlockMask prebuilt. Only visible scores count as work."""
    peak = peak_gflops()
    for name, mask_mod in REGULAR.items():
        times, flops = _forward_times(mask_mod, torch.float32)
        ours, flex = times["attnpass ms"], times["FlexAttention ms"]
        shares = {
            f"{who}, of {peak:.0f} GFLOP/s": f"{flops / ms / 1e6 / peak:.0%}"
            for who, ms in [("flex", flex), ("attnpass", ours)]
        }
        yield {"mask": name, **times, "against flex": ratio(flex, ours), **shares}


def bfloat16():
    """The same in bfloat16."""
    for name, mask_mod in REGULAR.items():
        times, _ = _forward_times(mask_mod, torch.bfloat16)
        best = min(times["Inductor ms"], times["FlexAttention ms"])
        yield {"mask": name, **times, "against the faster": ratio(best, times["attnpass ms"])}


def unmasked():
    """No mask, float32, 4096 tokens, against ONNX Runtime's MultiHeadAttention. Both get heads interleaved by token."""
    peak, qkv = peak_gflops(), [torch.randn(1, 4096, HEADS * SIZE) for _ in range(3)]

    def by_token(*qkv):
        return sdpa(*(x.unflatten(2, (HEADS, SIZE)).transpose(1, 2) for x in qkv)).transpose(1, 2).flatten(2)

    ours, theirs = compiled(by_token, "attnpass"), multi_head_attention(HEADS, *qkv)
    torch.testing.assert_close(ours(*qkv), theirs())
    times = race({"SDPA ms": lambda: by_token(*qkv), "ONNX Runtime ms": theirs, "attnpass ms": lambda: ours(*qkv)}, 8)
    share = 4 * HEADS * SIZE * 4096**2 / times["attnpass ms"] / 1e6 / peak
    lead = ratio(times["ONNX Runtime ms"], times["attnpass ms"])
    yield {**times, "against ONNX Runtime": lead, f"attnpass, of {peak:.0f} GFLOP/s": f"{share:.0%}"}


def irregular():
    """Irregular masks at 1024 tokens."""
    for name, mask_mod in IRREGULAR.items():
        arguments, ours = (*inputs(1024), dense(mask_mod, 1024)), compiled(attend, "attnpass")
        times = race({"SDPA ms": lambda a=arguments: attend(*a), "attnpass ms": lambda a=arguments, f=ours: f(*a)})
        yield {"mask": name, **times, "speed-up": ratio(*times.values())}


def training():
    """Forward plus backward at 4096 tokens."""
    for name in ("causal", "causal window of 256", "8 packed causal documents"):
        qkv, mask = inputs(4096, requires_grad=True), dense(REGULAR[name], 4096)

        def step(function, qkv=qkv, mask=mask):
            return lambda: torch.autograd.grad(function(*qkv, mask), qkv, qkv[0].detach())

        with torch.enable_grad():
            times = race({"SDPA ms": step(attend), "attnpass ms": step(compiled(attend, "attnpass"))})
        yield {"mask": name, **times, "speed-up": ratio(*times.values())}


def small():
    """Short sequences and other head sizes: batch 2, causal with padding, built in the graph."""

    def padded_causal(q, k, v, pad):
        return sdpa(q, k, v, torch.ones(q.size(2), k.size(2), dtype=torch.bool).tril() & pad[:, None, None])

    threads = torch.get_num_threads()
    for length, size, cores in itertools.product((16, 64, 256), (32, 256), sorted({1, threads})):
        torch.set_num_threads(cores)
        arguments = *(torch.randn(2, HEADS, length, size) for _ in range(3)), torch.ones(2, length, dtype=torch.bool)
        rivals = {f"{name} ms": compiled(padded_causal, name.lower()) for name in ("Inductor", "attnpass")}
        times = race({name: lambda f=f, a=arguments: f(*a) for name, f in rivals.items()}, seconds=1.5)
        yield {"tokens": length, "head size": size, "threads": cores, **times, "speed-up": ratio(*times.values())}
    torch.set_num_threads(threads)


def decode():
    """One token against 512 live slots of 4096: batch 2, 8 query heads on 2 key heads, repeated as models do."""

    def step(q, k, v, mask):
        k, v = (x[:, :, None].expand(-1, -1, 4, -1, -1).flatten(1, 2) for x in (k, v))
        return sdpa(q, k, v, mask)

    mask = (torch.arange(4096) < 512).expand(2, 1, 1, -1).contiguous()
    arguments = torch.randn(2, HEADS, 1, SIZE), torch.randn(2, 2, 4096, SIZE), torch.randn(2, 2, 4096, SIZE), mask
    rivals = {f"{name} ms": compiled(step, name.lower()) for name in ("Inductor", "attnpass")}
    times = race({name: lambda f=f: f(*arguments) for name, f in rivals.items()})
    yield {**times, "speed-up": ratio(*times.values())}
