"""The kernels as a GPU would get them. They are compiled, and never run."""

import collections
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lowering.cuda.flash.build import COMMON, SHARED_MEMORY, VARIANTS

QUICK = [(80, "128"), (90, "unequal sizes"), (100, "64"), (90, "everything")]
OTHERS = [(x, name) for x in SHARED_MEMORY for name in VARIANTS if (x, name) not in QUICK]


@pytest.mark.parametrize(
    ("architecture", "name"), [*QUICK, *(pytest.param(*x, marks=pytest.mark.slow) for x in OTHERS)]
)
def test_a_variant_fits_and_is_compiled_once_for_all_masks_and_lengths(architecture, name):
    command = [sys.executable, "-m", "tests.lowering.cuda.flash.build", str(architecture), name]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, cwd=Path(__file__).parents[4])
    kernels = [json.loads(line) for line in output.splitlines()]
    assert max(x["shared"] for x in kernels) <= SHARED_MEMORY[architecture]
    assert architecture != 90 or not any(x["lost"] for x in kernels), kernels
    # On an H100 these were faster than any tiling that spills nothing. Other GPUs are timed on first use.
    assert architecture != 90 or name not in COMMON or max(x["spilled"] for x in kernels) <= 128, kernels
    counts = collections.Counter(x["kernel"] for x in kernels if not x["kernel"].startswith("_"))
    bounds_scores = bool(VARIANTS[name].bias) and not VARIANTS[name].caps  # which a few queries do without
    assert counts == {"attend": 1 + bounds_scores, "merge": 1, "query_gradient": 1, "key_gradients": 1}
