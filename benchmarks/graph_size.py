"""How attnpass's own compile time grows with a graph."""

import functools
import time

import torch
import torch.nn.functional as F
from torch.nn.functional import scaled_dot_product_attention as sdpa


def _joined(x, count):
    strips = [F.pad(torch.ones(4, 4, dtype=torch.bool), (4 * j, 4 * (count - j - 1))) for j in range(count)]
    return sdpa(x, x, x, torch.cat(strips))


def _written_in_place(x, count):
    mask = torch.zeros(4 * count, 4 * count, dtype=torch.bool)
    for j in range(0, 4 * count, 4):
        mask[j : j + 4, j : j + 4] = True
    return sdpa(x, x, x, mask)


def _united(x, count):
    i = torch.arange(4 * count)
    blocks = [(i[:, None] // 4 == j) & (i // 4 == j) for j in range(count)]
    return sdpa(x, x, x, functools.reduce(torch.logical_or, blocks))


def _layers(x, count):
    for _ in range(count):
        x = x + 0.01 * sdpa(x, x, x, is_causal=True)
    return x


GRAPHS = {
    "strips joined by cat": (_joined, (60, 240)),
    "strips written in place": (_written_in_place, (60, 240)),
    "strips joined by or": (_united, (60, 240)),
    "sites": (_layers, (125, 500)),
}


def graph_size():
    """Processor seconds for the first call, with no compiler after Dynamo or attnpass."""
    ours = {"backend": "attnpass", "options": {"compiler": "eager"}}
    _seconds(_layers, 1, ours)
    for name, (program, counts) in GRAPHS.items():
        for count in counts:
            stock = _seconds(program, count, {"backend": "eager"})
            yield {"graph": f"{count} {name}", "Dynamo s": stock, "added s": _seconds(program, count, ours) - stock}


def _seconds(program, count, how):
    x = torch.randn(1, 2, 64 if program is _layers else 4 * count, 8)
    torch.compiler.reset()
    start = time.process_time()
    torch.compile(program, **how)(x, count)
    return time.process_time() - start
