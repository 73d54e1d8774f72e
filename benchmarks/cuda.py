"""attnpass against stock Inductor and hand-written kernels on a CUDA device: python -m benchmarks.cuda

One attention call in bfloat16 with 16 heads. attnpass and Inductor get the same program, which builds its mask from
positions and data, so planning is included. FlexAttention is timed with `create_block_mask` and with its BlockMask
prebuilt. The other hand-written calls get their lengths for nothing.
"""

import functools
import itertools

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention as sdpa

from attnpass import Report
from attnpass.backend import Backend
from benchmarks import on_gpu
from benchmarks.timing import compiled, ratio

WINDOW, DOCUMENTS = 256, 8
# Each takes query and key positions, each token's document, and whether each key is live.
MASKS = {
    "all ones": lambda q, k, ids, live: live[k],
    "causal": lambda q, k, ids, live: k <= q,
    "causal window": lambda q, k, ids, live: (k <= q) & (q - k < WINDOW),
    "packed causal documents": lambda q, k, ids, live: (k <= q) & (ids[q] == ids[k]),
    "half of the keys": lambda q, k, ids, live: live[k],
}


class Problem:
    def __init__(self, name, length, size):
        self.name, self.length = name, length
        self.live_keys = length // 2 if name == "half of the keys" else length
        positions = torch.arange(length, device="cuda")
        lengths = torch.rand(DOCUMENTS, generator=torch.Generator().manual_seed(0)).add(0.5).cumsum(0)
        self.starts = torch.cat([torch.zeros(1), lengths / lengths[-1] * length]).int().cuda()
        self.data = torch.bucketize(positions, self.starts, right=True), positions < self.live_keys
        # Token-major, as projections leave them.
        tokens = torch.randn(4, 1, length, 16, size, device="cuda", dtype=torch.bfloat16).transpose(2, 3)
        self.qkv, self.grad = [x.detach().requires_grad_() for x in tokens[:3]], tokens[3]

    def program(self, backend, **options):
        mask = MASKS[self.name]

        def attend(q, k, v, ids, live):
            positions = torch.arange(q.size(2), device=q.device)
            return sdpa(q, k, v, mask(positions[:, None], positions[None], ids, live))

        return functools.partial(compiled(attend, backend, **options), *self.qkv, *self.data)

    def by_hand(self):
        """The calls that can express the mask. FlexAttention is left out where SDPA needs no mask."""
        (q, k, v), live = self.qkv, self.live_keys
        if self.name == "causal":
            return {"SDPA": lambda: sdpa(q, k, v, is_causal=True)}
        if self.name in ("all ones", "half of the keys"):
            return {"SDPA": lambda: sdpa(q, k[:, :, :live], v[:, :, :live])}
        mask, (ids, flags), flex = MASKS[self.name], self.data, compiled(flex_attention, "inductor")
        sizes = None, None, self.length, self.length
        build = functools.partial(compiled(create_block_mask, "inductor"), lambda b, h, i, j: mask(i, j, ids, flags))
        blocks = build(*sizes)
        starts, left = (self.starts[[0, -1]], WINDOW - 1) if self.name == "causal window" else (self.starts, -1)
        lengths = starts, starts, *[int(starts.diff().max())] * 2

        def varlen():
            out = varlen_attn(*(x.squeeze(0).transpose(0, 1) for x in self.qkv), *lengths, window_size=(left, 0))
            return out.transpose(0, 1)[None]

        return {
            "flex": lambda: flex(q, k, v, block_mask=build(*sizes)),
            "flex, prebuilt": lambda: flex(q, k, v, block_mask=blocks),
            "varlen": varlen,
        }

    def forward(self, call):
        with torch.no_grad():
            return call()

    def both(self, call):
        out = call()
        return out.detach(), *torch.autograd.grad(out, self.qkv, self.grad)


def case(name, length, size):
    problem, report = Problem(name, length, size), Report()
    calls = {"Inductor": problem.program("inductor"), "attnpass": problem.program(Backend(report)), **problem.by_hand()}
    steps = {"forward": problem.forward, "and backward": problem.both}
    for step in steps.values():
        want = step(calls["Inductor"])
        for call in calls.values():
            torch.testing.assert_close(step(call), want, atol=0.1, rtol=0.05)
    yield
    for (label, step), site in zip(steps.items(), report.sites, strict=True):
        times = on_gpu.milliseconds({rival: functools.partial(step, call) for rival, call in calls.items()})
        ours, stock = times.pop("attnpass"), times.pop("Inductor")
        best = min(times, key=times.get)
        yield {
            "mask": name,
            "tokens": length,
            "head size": size,
            "pass": label,
            "kernel": site.kernel,
            "ms": ours,
            "against Inductor": ratio(stock, ours),
            "against flex": ratio(times["flex"], ours) if "flex" in times else "",
            "against the best": f"{ratio(times[best], ours)} {best}",
        }


if __name__ == "__main__":
    parser = on_gpu.parser_for(__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[2048, 8192, 32768])
    parser.add_argument("--head-sizes", type=int, nargs="+", default=[64, 128])
    parser.add_argument("--masks", nargs="+", choices=MASKS, default=list(MASKS))
    given = parser.parse_args()
    shapes = itertools.product(given.masks, given.tokens, given.head_sizes)
    on_gpu.run([functools.partial(case, *shape) for shape in shapes], given.processes)
