"""Writes docs/models.md from a run of every zoo case: python -m benchmarks.model_table

With `--sweep LOG` it writes only the page's last section, from the log of `python -m benchmarks.architectures`.
"""

import argparse
import json
from collections import Counter
from pathlib import Path

import torch
from tqdm import tqdm

from benchmarks import totals
from tests.harness import Compiled
from tests.zoo import CASES, comparable, eager_output

PAGE = """\
# Models

What attnpass does with the {count} cases in `tests/zoo`: real architectures, two layers deep, with random weights and
the masks that their users give them. `python -m benchmarks.model_table` writes this page from a run on the CPU in
float32 (torch {torch}). The error is the largest difference between the rewritten graph and eager.

A suffix names the transformers attention implementation. `torch_encoder_causal` never reaches any backend, because
`nn.TransformerEncoder` inspects its mask unless it is given `is_causal=True`. For `torch_encoder_padded_nested` only
real tokens are compared: eager's nested tensors leave zeros at padding, which no compiled run does.

{table}

"""
HEADING = "## Every architecture\n"
SWEEP = """
`python -m benchmarks.architectures --log LOG` shrinks the default config of each architecture, draws its weights,
guesses its inputs and compares one forward pass with eager. `python -m benchmarks.model_table --sweep LOG` writes the
totals here.

- It runs on the CPU in float32, without gradients or Inductor. A value is wrong if it is off by more than 0.1%, plus
  twice what a change in the last bit of the weights does to eager.
- It takes each model type of transformers' `AutoModel`, each model class of diffusers, and one model of each family in
  timm. transformers and timm are set to hand-written attention. Most models of several media run on text alone.
- A model is not built or run if its default config is incomplete or stays too large, if it needs another package, or
  if no guess at its inputs works.
- A counter that shares no code with the finders counts fused calls, and softmaxes between two products, in eager. What
  it counts beyond a model's sites is not listed. A model in which it counts none is not compiled.

{tables}
"""


def row(name):
    torch.compiler.reset()
    model, inputs = CASES[name]("tiny")
    compiled = Compiled(model, fullgraph=False, strict=False, compiler="eager")
    with torch.no_grad():
        error = (comparable(name, compiled(**inputs), inputs) - eager_output(name, model, inputs)).abs().max()
    sites = compiled.sites
    masks = Counter(site.mask for site in sites if site.kernel)
    return {
        "case": f"`{name}`",
        "spelling": ", ".join(sorted({site.spelling for site in sites})),
        "sites: mask": "<br>".join(f"{count}: {mask}".replace("|", "\\|") for mask, count in masks.items()),
        "rewrites": ", ".join(sorted({rewrite for site in sites for rewrite in site.rewrites})),
        "kernel": ", ".join(sorted({site.kernel or f"none. {site.declined[-1]}" for site in sites})),
        "error": f"{error:.0e}" if error else "0",
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweep", type=argparse.FileType(), metavar="LOG")
    path = Path(__file__).parents[1] / "docs" / "models.md"
    zoo, _, sweep = path.read_text(encoding="utf-8").partition(HEADING)
    if log := parser.parse_args().sweep:
        sweep = SWEEP.format(tables=totals.tables(list(map(json.loads, log))))
    else:
        table = totals.markdown([row(name) for name in tqdm(CASES)])
        zoo = PAGE.format(count=len(CASES), torch=torch.__version__, table=table)
    path.write_text(zoo + HEADING + sweep, encoding="utf-8")
