"""Choose a kernel in a config file, and dump what attnpass did. Give a folder as the argument to keep the dumps."""

import json
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F

CONFIG = """\
kernels = ["sliced_sdpa"]
compiler = "aot_eager"  # quicker than Inductor while you look at graphs
dump_dir = "dumps"      # beside this file
strict = true
"""


def attend(query, key, value):
    distance = torch.arange(query.size(2))[:, None] - torch.arange(key.size(2))
    return F.scaled_dot_product_attention(query, key, value, (distance >= 0) & (distance < 64))


with tempfile.TemporaryDirectory() as temporary:
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else temporary)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "example.toml").write_text(CONFIG)

    # ATTNPASS_CONFIG=example.toml does the same without a change to the program.
    compiled = torch.compile(attend, backend="attnpass", options={"config": folder / "example.toml"})
    inputs = torch.randn(3, 1, 2, 512, 32)
    torch.testing.assert_close(compiled(*inputs), attend(*inputs))

    dump = max((folder / "dumps").glob("graph_*"))
    print(*sorted(dump.iterdir()), sep="\n")
    (site,) = json.loads((dump / "report.json").read_text(encoding="utf-8"))["sites"]
    print(f"{site['mask']}: {site['kernel']}")
    assert site["kernel"] == "sliced_sdpa"
