"""How often the host waits for the device, and device graphs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import attnpass
from attnpass.backend import backend
from attnpass.lowering.cuda import ops
from attnpass.plans import blocks
from tests.harness import assert_same, padding
from tests.lowering.cuda.runs import OnCuda, moved, needs_gpu, no_host_sync
from tests.lowering.cuda.test_varlen import causal_padded, operands, padded


def test_varlen_syncs_once_per_mask_and_not_again_inside_reuse_plans():
    command = [sys.executable, "-m", "tests.lowering.cuda.count_syncs"]
    result = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == {"padding": [0, 0, 0], "documents": [1, 1, 0], "dense": [1, 1, 0]}


def test_the_operators_that_device_graphs_capture_read_no_value():
    live = torch.empty(2, 30, dtype=torch.bool, device="meta")
    pairs = [
        (ops._pack_keys(live, live), ops.pack_keys(live, live)),
        (blocks._block_lists([live.mT]), blocks.block_lists([live.mT])),
    ]
    for real, fake in pairs:
        assert [(x.shape, x.stride(), x.dtype) for x in real] == [(x.shape, x.stride(), x.dtype) for x in fake]


@needs_gpu
def test_flex_never_syncs():
    inputs = *operands(300, requires_grad=False), padding(300, 12, total=300)
    compiled, on_device = OnCuda(causal_padded, "flex", compiler="inductor").check(*inputs), moved(inputs)
    with no_host_sync():
        out = compiled(*on_device)
    assert_same(out.cpu(), causal_padded(*inputs))


@needs_gpu
@pytest.mark.parametrize(
    ("function", "kernel"), [(padded, "varlen"), (causal_padded, "varlen"), (causal_padded, "flex")]
)
def test_reduce_overhead_follows_new_mask_values(function, kernel):
    compiled = torch.compile(function, backend=backend, mode="reduce-overhead")
    inputs = operands(300, requires_grad=False)
    on_device = moved([*inputs, padding(1, 1, total=300)])
    with attnpass.use(kernels=[kernel]):
        for lengths in ((300, 12), (7, 200), (129, 129), (0, 300), (300, 1)):
            live = padding(*lengths, total=300)
            on_device[3].copy_(live)
            assert_same(compiled(*on_device).cpu(), function(*inputs, live))
