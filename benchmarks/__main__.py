"""Runs the benchmarks, and writes their tables and a plot. Run it on a quiet machine."""

import argparse
from pathlib import Path

import torch
from tabulate import tabulate
from tqdm import tqdm

from benchmarks import masks
from benchmarks.balance import balance
from benchmarks.compile_time import compile_time, packed_compile_time
from benchmarks.eager_calls import eager_calls
from benchmarks.graph_size import graph_size
from benchmarks.long_window import long_window
from benchmarks.models import models
from benchmarks.padding import padded_training, padding
from benchmarks.plot import PANELS, save_plot
from benchmarks.pretrained import pretrained
from benchmarks.sweep import sweep

SUITES = [masks.float32, masks.unmasked, masks.bfloat16, masks.irregular, masks.training, masks.decode, masks.small]
SUITES = {
    suite.__name__: suite
    for suite in [
        padding,
        padded_training,
        pretrained,
        *SUITES,
        eager_calls,
        sweep,
        balance,
        models,
        long_window,
        compile_time,
        packed_compile_time,
        graph_size,
    ]
}


def measure(name):
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        rows = list(tqdm(SUITES[name](), desc=name, unit=" rows", leave=False))
    return [
        {key: f"{x:.{3 if x < 1 else 1}f}" if isinstance(x, float) else x for key, x in row.items()} for row in rows
    ]


parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--only", nargs="+", choices=SUITES, default=SUITES)
parser.add_argument("--out", type=Path, default="build/benchmarks", help="where tables.md and speed.png go")
arguments = parser.parse_args()
arguments.out.mkdir(parents=True, exist_ok=True)

processor = f"{torch.cpu.get_capabilities()['cpu_name']} ({torch.backends.cpu.get_cpu_capability()})"
machine = f"{processor}, {torch.get_num_threads()} threads, torch {torch.__version__}"
tables, sections = {}, [machine]
for name in tqdm(arguments.only, unit=" tables"):
    tables[name] = measure(name)
    table = tabulate(tables[name], headers="keys", tablefmt="github", disable_numparse=True)
    sections.append(f"## {name}\n\n{SUITES[name].__doc__}\n\n{table}\n")
    tqdm.write(sections[-1])
    (arguments.out / "tables.md").write_text("\n\n".join(sections))
if tables.keys() >= PANELS.keys():
    save_plot(tables, machine, arguments.out / "speed.png")
print(f"Written to {arguments.out}")
