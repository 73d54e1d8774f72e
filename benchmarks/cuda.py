"""attnpass against stock Inductor and hand-written kernels on a CUDA device: python -m benchmarks.cuda

One attention call in bfloat16 with 16 heads of 128, forward and backward. attnpass and Inductor get the same program,
which builds its mask from positions and data. The hand-written calls get their BlockMask or lengths prebuilt.
"""

import argparse
import itertools
import statistics
import time

import torch
from tabulate import tabulate
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention as sdpa
from tqdm import tqdm

from attnpass import Report
from attnpass.backend import Backend
from benchmarks.timing import compiled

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
    def __init__(self, name, length, heads, size, device):
        self.name, self.length, self.device = name, length, device
        self.live_keys = length // 2 if name == "half of the keys" else length
        positions = torch.arange(length, device=device)
        self.data = positions * DOCUMENTS // length, positions < self.live_keys
        # Token-major, as projections leave them.
        tokens = [torch.randn(1, length, heads, size, device=device, dtype=torch.bfloat16) for _ in range(3)]
        self.qkv = [x.transpose(1, 2).requires_grad_(device == "cuda") for x in tokens]

    def program(self, backend, **options):
        mask = MASKS[self.name]

        def attend(q, k, v, ids, live):
            positions = torch.arange(q.size(2), device=q.device)
            return sdpa(q, k, v, mask(positions[:, None], positions[None], ids, live))

        function = compiled(attend, backend, **options)
        return lambda: function(*self.qkv, *self.data)

    def by_hand(self):
        """The calls that can express the mask. FlexAttention is left out where plain flash needs no mask."""
        (q, k, v), live = self.qkv, self.live_keys
        if self.name == "causal":
            return {"flash": lambda: sdpa(q, k, v, is_causal=True)}
        if self.name in ("all ones", "half of the keys"):
            return {"flash": lambda: sdpa(q, k[:, :, :live], v[:, :, :live])}
        mask, (ids, flags), flex = MASKS[self.name], self.data, compiled(flex_attention, "inductor")
        build = compiled(create_block_mask, "inductor")
        blocks = build(lambda b, h, i, j: mask(i, j, ids, flags), None, None, self.length, self.length, self.device)
        calls = {"flex": lambda: flex(q, k, v, block_mask=blocks)}
        if self.device == "cuda":
            count, left = (1, WINDOW - 1) if self.name == "causal window" else (DOCUMENTS, -1)
            starts = (torch.arange(count + 1, device=self.device) * self.length + count - 1).div(count).int()
            lengths = starts, starts, *[-(-self.length // count)] * 2

            def varlen():
                out = varlen_attn(*(x[0].transpose(0, 1) for x in self.qkv), *lengths, window_size=(left, 0))
                return out.transpose(0, 1)[None]

            calls["varlen"] = varlen
        return calls

    def milliseconds(self, call):
        """The median of forward and, on a GPU, of forward plus backward."""

        def both():
            torch.autograd.grad(call(), self.qkv, self.qkv[0].detach())

        return [self._median(step) for step in ([call, both] if self.device == "cuda" else [call])]

    def _median(self, step):
        samples = []
        for repeats in (1, 3, 3, 3):  # the first compiles
            start = time.perf_counter()
            for _ in range(repeats):
                step()
            if self.device == "cuda":
                torch.cuda.synchronize()
            samples.append((time.perf_counter() - start) * 1000 / repeats)
        return statistics.median(samples[1:])


def rows_for(problem):
    inductor = problem.program("inductor")
    want, stock = inductor().detach(), problem.milliseconds(inductor)
    hand = {name: problem.milliseconds(call) for name, call in problem.by_hand().items()}
    also = {"causal": ["gpu_flash"], "all ones": ["varlen"], "half of the keys": ["varlen"]}
    for kernel in [None, *also.get(problem.name, ["flex", "varlen"])]:
        report = Report()
        call = problem.program(Backend(report), options={"target": "cuda", "kernels": [kernel] * bool(kernel)})
        torch.testing.assert_close(call().detach(), want, atol=5e-2, rtol=5e-2)
        for step, ours in enumerate(problem.milliseconds(call)):
            best = min(hand, key=lambda name: hand[name][step])
            yield {
                "mask": problem.name,
                "tokens": problem.length,
                "pass": ("forward", "forward + backward")[step],
                "kernel": report.sites[0].kernel + " (default)" * (kernel is None),
                "attnpass ms": ours,
                "Inductor ms": stock[step],
                "best by hand": best,
                "its ms": hand[best][step],
                "against Inductor": stock[step] / ours,
                "against by hand": hand[best][step] / ours,
            }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[2048, 8192, 32768])
    parser.add_argument("--heads", type=int, default=16)
    parser.add_argument("--head-size", type=int, default=128)
    parser.add_argument("--masks", nargs="+", choices=MASKS, default=list(MASKS))
    parser.add_argument("--minutes", type=float, default=8, help="no case is started that would end later")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only checks the script")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("There is no CUDA device.")

    deadline, longest, rows, skipped = time.monotonic() + 60 * arguments.minutes, 0.0, [], []
    for length, name in tqdm(list(itertools.product(arguments.tokens, arguments.masks)), unit="case"):
        start = time.monotonic()
        if start + 1.5 * longest > deadline:
            skipped.append(f"{name} at {length}")
            continue
        rows += rows_for(Problem(name, length, arguments.heads, arguments.head_size, arguments.device))
        longest = max(longest, time.monotonic() - start)
    print(torch.cuda.get_device_name() if arguments.device == "cuda" else "CPU", "with torch", torch.__version__)
    print(tabulate(rows, headers="keys", tablefmt="github", floatfmt=".2f"))
    if skipped:
        print("Out of time for:", ", ".join(skipped))


if __name__ == "__main__":
    main()
