"""Runs the benchmarks and prints their tables as Markdown. Run it on a quiet machine."""

import argparse

import torch
from tabulate import tabulate
from tqdm import tqdm

from benchmarks import masks
from benchmarks.compile_time import compile_time
from benchmarks.long_window import long_window
from benchmarks.models import models

SUITES = [masks.float32, masks.bfloat16, masks.irregular, masks.training, masks.decode, masks.small]
SUITES = {suite.__name__: suite for suite in [*SUITES, long_window, models, compile_time]}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--only", nargs="+", choices=SUITES, default=SUITES)
names = parser.parse_args().only

print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}")
for name in names:
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        rows = list(tqdm(SUITES[name](), desc=name, unit=" rows", leave=False))
    rows = [
        {key: f"{x:.{3 if x < 1 else 1}f}" if isinstance(x, float) else x for key, x in row.items()} for row in rows
    ]
    table = tabulate(rows, headers="keys", tablefmt="github", disable_numparse=True)
    print(f"\n## {name}\n\n{SUITES[name].__doc__}\n\n{table}", flush=True)
