import sys

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnpass
from tests.harness import Compiled, assert_same, padding, qkv
from tests.lowering.npu.on_device.runs import Run, moved
from tests.lowering.npu.stand_in import mindiesd
from tests.support.conformance import Conformance, CoreConformance


class TestOnTheStandIn(Conformance):
    device = "npu"

    @pytest.fixture(params=["npu_fusion_varlen", "npu_fusion_attention"])
    def kernel(self, request):
        return {"kernels": [request.param]}, request.param


class TestMindiesd(CoreConformance):
    case, device, dtype = "wan", "npu", torch.bfloat16
    other_kernels = frozenset({"npu_fusion_attention"})  # for cross-attention

    @pytest.fixture
    def kernel(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "mindiesd", mindiesd)
        monkeypatch.setenv("MINDIE_SD_FA_TYPE", "ascend_laser_attention")
        return {"kernels": ["npu_mindiesd"]}, "npu_mindiesd"


@torch.no_grad()
def test_reused_plans_cost_no_sync():
    def attend(q, k, v, pad):
        return sdpa(q, k, v, pad[:, None, None])

    compiled, inputs, prompts = Compiled(attend), qkv(), [padding(60, 20), padding(3, 70)]
    on_device, syncs = moved((inputs, prompts)), []
    with attnpass.reuse_plans():
        for step in range(6):
            run = Run.of(compiled, *on_device[0], on_device[1][step % 2])
            assert_same(run.result, attend(*inputs, prompts[step % 2]))
            syncs.append(run.syncs)
    assert syncs == [1, 1, 0, 0, 0, 0]
