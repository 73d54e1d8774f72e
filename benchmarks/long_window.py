"""A causal window of 256, built in the graph, at growing lengths. Each measurement has a process of its own."""

import json
import subprocess
import sys
from pathlib import Path

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from benchmarks.masks import inputs
from benchmarks.timing import compiled, race


def windowed(q, k, v):
    i, j = torch.arange(q.size(2))[:, None], torch.arange(k.size(2))
    return sdpa(q, k, v, (j <= i) & (i - j < 256))


def long_window():
    """A window built in the graph. Memory is the rise in peak resident size during one call, its output included."""
    for backend, length in [("inductor", 8192), *(("attnpass", 8192 << doublings) for doublings in range(4))]:
        command = [sys.executable, "-m", __name__, backend, str(length)]
        yield {"backend": backend, "tokens": length, **json.loads(subprocess.check_output(command))}


def _mebibytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


if __name__ == "__main__":
    function, qkv = compiled(windowed, sys.argv[1]), inputs(int(sys.argv[2]))
    # Measured from before the first call, so that nothing can hide in memory that an earlier call freed.
    compiled(windowed, sys.argv[1])(*inputs(300))
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _mebibytes("VmRSS")
    function(*qkv)
    added = round(_mebibytes("VmHWM") - before)
    print(json.dumps({"added MiB": added, **race({"ms": lambda: function(*qkv)}, seconds=2)}))
