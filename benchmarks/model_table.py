"""Writes docs/models.md from a run of every zoo case: python -m benchmarks.model_table"""

from collections import Counter
from pathlib import Path

import torch
from tabulate import tabulate
from tqdm import tqdm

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
    table = tabulate([row(name) for name in tqdm(CASES)], headers="keys", tablefmt="github", disable_numparse=True)
    compact = "\n".join(" ".join(line.split()) for line in table.splitlines())
    page = PAGE.format(count=len(CASES), torch=torch.__version__, table=compact)
    (Path(__file__).parents[1] / "docs" / "models.md").write_text(page, encoding="utf-8")
