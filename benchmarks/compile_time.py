"""The first call of a padded model, with cold compile caches. Each measurement has a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
import time
from unittest import mock

import torch
import transformers

from attnpass.lowering.cpu import build
from attnpass.pipeline import Pipeline
from benchmarks.padding import MINI_LM, Embedder, batch
from benchmarks.timing import ratio
from tests.zoo.common import Size, text_inputs
from tests.zoo.language import decoder_fields, transformers_model


def compile_time():
    """Seconds to compile a padded Llama with empty caches. attnpass's own kernel is already built."""
    build.load()
    for layers in (4, 16, 40):
        yield {"layers": layers, **_columns(str(layers))}


def packed_compile_time():
    """Seconds to compile a pooled all-MiniLM-L6-v2, whose padding is taken out, with empty caches."""
    build.load()
    yield _columns("pooled")


def _columns(case):
    (stock, _), (ours, share) = (_in_new_process(backend, case) for backend in ("inductor", "attnpass"))
    return {"Inductor s": stock, "attnpass s": ours, "ratio": ratio(ours, stock), "in attnpass s": share}


def _in_new_process(backend, case):
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache}
        return json.loads(subprocess.check_output([sys.executable, "-m", __name__, backend, case], env=environment))


def _built(case):
    if case == "pooled":
        model = Embedder(transformers.AutoModel.from_pretrained(MINI_LM, add_pooling_layer=False), pools=True)
        return model.eval(), dict(zip(("ids", "mask"), batch(32, 256, 0.58), strict=True))
    model = transformers_model("llama", "sdpa", **decoder_fields(Size("tiny")) | {"num_hidden_layers": int(case)})
    return model.eval(), text_inputs("left_padded", 128)


def _measure(backend, case):
    model, inputs = _built(case)
    spent, run = [], Pipeline.run

    def timed_run(pipeline):
        start = time.perf_counter()
        sites = run(pipeline)
        spent.append(time.perf_counter() - start)
        return sites

    start = time.perf_counter()
    with torch.no_grad(), mock.patch.object(Pipeline, "run", timed_run):
        torch.compile(model, backend=backend)(**inputs)
    return time.perf_counter() - start, sum(spent)


if __name__ == "__main__":
    print(json.dumps(_measure(sys.argv[1], sys.argv[2])))
