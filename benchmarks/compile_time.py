"""The first call of a padded Llama, with cold compile caches. Each measurement has a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
import time
from unittest import mock

import torch

from attnpass.lowering.cpu import build
from attnpass.pipeline import Pipeline
from benchmarks.timing import ratio
from tests.zoo.common import Size, text_inputs
from tests.zoo.language import decoder_fields, transformers_model


def compile_time():
    """Seconds to compile a padded Llama with empty caches. attnpass's own kernel is already built."""
    build.load()
    for layers in (4, 16, 40):
        (stock, _), (ours, share) = (_in_new_process(backend, layers) for backend in ("inductor", "attnpass"))
        yield {
            "layers": layers,
            "Inductor s": stock,
            "attnpass s": ours,
            "ratio": ratio(ours, stock),
            "in attnpass s": share,
        }


def _in_new_process(backend, layers):
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache}
        return json.loads(
            subprocess.check_output([sys.executable, "-m", __name__, backend, str(layers)], env=environment)
        )


def _measure(backend, layers):
    model = transformers_model("llama", "sdpa", **decoder_fields(Size("tiny")) | {"num_hidden_layers": layers}).eval()
    spent, run = [], Pipeline.run

    def timed_run(pipeline):
        start = time.perf_counter()
        sites = run(pipeline)
        spent.append(time.perf_counter() - start)
        return sites

    start = time.perf_counter()
    with torch.no_grad(), mock.patch.object(Pipeline, "run", timed_run):
        torch.compile(model, backend=backend)(**text_inputs("left_padded", 128))
    return time.perf_counter() - start, sum(spent)


if __name__ == "__main__":
    print(json.dumps(_measure(sys.argv[1], int(sys.argv[2]))))
