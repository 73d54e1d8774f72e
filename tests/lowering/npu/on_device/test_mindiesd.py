"""Laser attention keeps unmasked self-attention, and gets nothing else."""

import sys

import pytest
import torch
import torch.nn.functional as F

from tests.harness import Compiled, assert_same, padding, qkv
from tests.lowering.npu.on_device.runs import OnDevice, Run, moved
from tests.lowering.npu.stand_in import mindiesd
from tests.lowering.npu.stand_in.reference import IllegalCall

sdpa = F.scaled_dot_product_attention
LASER = "ascend_laser_attention"


@pytest.fixture(autouse=True)
def _installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "mindiesd", mindiesd)
    monkeypatch.setenv("MINDIE_SD_FA_TYPE", LASER)
    mindiesd.calls.clear()


def laser(q, k, v, mask=None):
    return mindiesd.laser_attention(q, k, v, 0.25, mask)


def half(queries, keys=None, **options):
    return qkv(queries, keys, batch=1, heads=2, dtype=torch.float16, **options)


def test_the_variable_picks_the_kernel_for_self_attention(monkeypatch):
    compiled = OnDevice(lambda q, k, v: sdpa(q, k, v))
    for op_type in (LASER, "prompt_flash_attn"):
        monkeypatch.setenv("MINDIE_SD_FA_TYPE", op_type)
        assert compiled.check(*half(20)).calls == []
    monkeypatch.setenv("MINDIE_SD_FA_TYPE", "fused_attn_score")
    assert compiled.check(*half(20)).forms == {("BNSD", 0)}
    assert mindiesd.calls == [LASER, "prompt_flash_attn"]
    assert [site.kernel for site in compiled.sites] == ["npu_mindiesd", "npu_mindiesd", "npu_fusion_attention"]


NOT_FOR_LASER = {
    "lengths differ": lambda q, k, v, live: sdpa(q, k[:, :, :5], v[:, :, :5]),
    "has a mask": lambda q, k, v, live: sdpa(q, k, v, live),
    "a mask, which": lambda q, k, v, live: sdpa(q, k, v, is_causal=True),
    "one shape": lambda q, k, v, live: sdpa(q, k[:, :1], v[:, :1], enable_gqa=True),
    "float16 and bfloat16": lambda q, k, v, live: sdpa(q.float(), k.float(), v.float()),
    "at most 128": lambda q, k, v, live: sdpa(*(x.repeat(1, 1, 1, 9) for x in (q, k, v))),
}


@pytest.mark.parametrize("reason", NOT_FOR_LASER)
def test_other_sites_never_reach_it_even_on_request(reason):
    compiled = OnDevice(NOT_FOR_LASER[reason], kernels=["npu_mindiesd"], compiler="eager")
    assert len(compiled.check(*half(20), padding(7, total=20)).calls) == 1
    assert mindiesd.calls == []
    assert reason in compiled.site.declined[0]


def test_training_does_not_reach_it():
    assert OnDevice(lambda q, k, v: sdpa(q, k, v)).check(*half(20, requires_grad=True)).calls
    assert mindiesd.calls == []


def test_laser_attention_fails_on_unequal_lengths():
    with pytest.raises(IllegalCall, match="equal lengths"):
        laser(*moved(half(300, 20)))


# The last pair is padded to equal lengths.
@pytest.mark.parametrize(("queries", "keys"), [(300, 20), (512, 256), (30, 20)])
def test_a_laser_call_with_unequal_lengths_becomes_fusion_attention(queries, keys):
    compiled, operands = Compiled(laser), half(queries, keys)
    run = Run.of(compiled, *moved(operands))
    assert_same(run.result, sdpa(*operands))
    assert (compiled.site.spelling, compiled.site.kernel) == ("laser", "npu_fusion_attention")
    assert "cross_attention_fusion" in compiled.site.rewrites
    assert (run.call.key.size(2), mindiesd.calls) == (keys, [])


@pytest.mark.parametrize(("keys", "options"), [(30, {}), (30, {"dynamic": True}), (20, {"passes": []})])
def test_a_laser_call_stays_for_self_attention_or_without_the_pass(keys, options):
    compiled, operands = Compiled(laser, **options), half(30, keys)
    assert_same(Run.of(compiled, *moved(operands)).result, sdpa(*operands))
    assert (compiled.site.kernel, mindiesd.calls) == ("npu_mindiesd", [LASER])


def test_a_laser_call_with_a_mask_of_its_own_is_reported():
    compiled = Compiled(laser, strict=False)
    compiled(*moved([*half(30, 20), torch.ones(256, 256, dtype=torch.bool)]))
    assert compiled.site.kernel is None
    assert "with a mask" in compiled.site.declined[0]
