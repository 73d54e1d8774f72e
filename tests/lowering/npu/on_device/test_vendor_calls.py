"""Programs that call torch_npu's operators themselves, and what each chip and compiler is given."""

import sys

import pytest
import torch
import torch.nn.functional as F

from attnpass.compat import npu
from tests.harness import Compiled, assert_same, padding, qkv
from tests.lowering.npu.on_device.runs import OnDevice, Run, moved
from tests.lowering.npu.stand_in import vendor

ops, sdpa = torch.ops.npu, F.scaled_dot_product_attention
COMPRESSED = torch.ones(2048, 2048, dtype=torch.bool).triu(1)


def blocked(*lengths):
    return ~padding(*lengths, total=30)[:, None, None].expand(-1, 1, 20, -1).contiguous()


@pytest.mark.parametrize("layout", ["BNSD", "BSND"])
@pytest.mark.parametrize(
    "options",
    [
        {"sparse_mode": 3},
        {"atten_mask": blocked(30, 7)},
        {"atten_mask": blocked(30, 7).to(torch.uint8), "sparse_mode": 1, "pse": torch.randn(1, 4, 20, 30)},
        {"atten_mask": COMPRESSED, "sparse_mode": 2},
        {"atten_mask": COMPRESSED, "sparse_mode": 3},
        {"atten_mask": COMPRESSED, "sparse_mode": 4, "pre_tockens": 5, "next_tockens": 2},
    ],
)
@pytest.mark.parametrize("op", [ops.npu_fusion_attention, ops.npu_fusion_attention_v3.default])
def test_a_call_of_fusion_attention_keeps_its_values(op, options, layout):
    def attend(q, k, v, options):
        return op(q, k, v, 4, layout, scale=0.3, **options)[0]

    inputs = moved([*(x.transpose(1, 2) if layout == "BSND" else x for x in qkv(20, 30, kv_heads=2)), options])
    compiled = Compiled(attend, compiler="eager")
    assert_same(Run.of(compiled, *inputs).result, Run.of(attend, *inputs).result)
    assert compiled.site.spelling == "npu_fusion_attention"


def test_sequences_end_to_end_run_on_the_cpu_too():
    def attend(q, k, v, mask):
        ends = {"actual_seq_qlen": [5, 20], "actual_seq_kvlen": [9, 30]}
        return ops.npu_fusion_attention(q, k, v, 4, "TND", atten_mask=mask, sparse_mode=3, scale=0.3, **ends)[0]

    inputs = *(x[0].transpose(0, 1) for x in qkv(20, 30)), COMPRESSED
    compiled = Compiled(attend, compiler="eager")
    assert_same(compiled(*inputs), Run.of(attend, *moved(inputs)).result)
    assert compiled.site.kernel == "cpu_flash"


def test_a_mask_that_hides_nothing_is_dropped_and_padding_is_trimmed():
    def attend(q, k, v, mask):  # as diffusers' NPU backend calls it
        return ops.npu_fusion_attention(q, k, v, 4, "BNSD", atten_mask=mask, pre_tockens=65536, next_tockens=65536)[0]

    compiled = Compiled(attend, compiler="eager")
    for length in (30, 11):
        call = Run.of(compiled, *moved([*qkv(20, 30), blocked(length, length)])).call
        assert (call.atten_mask, call.key.size(2)) == (None, length)


@pytest.mark.parametrize("name", ["npu_prompt_flash_attention", "npu_fused_infer_attention_score"])
def test_the_operators_for_inference(name):
    def attend(q, k, v, mask):
        out = getattr(ops, name)(q, k, v, atten_mask=mask, num_heads=4, num_key_value_heads=2, sparse_mode=1)
        return out[0] if "infer" in name else out

    heads, mask = qkv(20, 30, kv_heads=2), blocked(30, 7)
    got = Run.of(
        Compiled(attend, compiler="eager"), *moved([*(x.transpose(1, 2).flatten(2) for x in heads), mask[:, 0]])
    )
    assert_same(got.result, sdpa(*heads, ~mask, scale=1, enable_gqa=True).transpose(1, 2).flatten(2))


def test_an_argument_that_is_not_understood_leaves_the_call_alone():
    compiled = Compiled(
        lambda q: ops.npu_fusion_attention(q, q, q, 4, "BNSD", softmax_layout="TND")[0], strict=False, compiler="eager"
    )
    assert Run.of(compiled, moved(qkv()[0])).call.softmax_layout == "TND"
    assert "`softmax_layout`" in compiled.site.declined[0]


def padded(q, k, v, live):
    return sdpa(*(x.transpose(1, 2) for x in (q, k, v)), live[:, None, None])


def token_major():
    return *(x.transpose(1, 2).contiguous() for x in qkv()), padding(70, 9)


@pytest.mark.parametrize(
    ("compiler", "chip", "name", "layout"),
    [
        ("npu_inductor", vendor.ASCEND_950, "npu_fusion_attention", "BSND"),
        ("npu", vendor.ASCEND_910B, "npu_fusion_attention", "BSND"),
        ("npugraph_ex", vendor.ASCEND_910B, "npu_fusion_attention_v3", "BNSD"),
    ],
)
def test_each_compiler_gets_what_it_can_take(compiler, chip, name, layout):
    vendor.chip.version = chip
    kernels = ["npu_fusion_attention"] * (compiler == "npu_inductor")
    call = OnDevice(padded, compiler=compiler, kernels=kernels).check(*token_major()).call
    assert (call.name, call.input_layout) == (name, layout)


def test_the_ascend_310b_gets_sdpa():
    vendor.chip.version = vendor.ASCEND_310B + 3
    compiled = OnDevice(padded, compiler="eager")
    assert (compiled.check(*token_major()).calls, compiled.site.kernel) == ([], "sdpa")


def test_a_mindiesd_that_cannot_be_imported_leaves_the_site_to_fusion_attention(monkeypatch, tmp_path):
    (tmp_path / "mindiesd.py").write_text("raise RuntimeError('Unsupported torch version')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "mindiesd", raising=False)
    monkeypatch.setenv("MINDIE_SD_FA_TYPE", "ascend_laser_attention")
    compiled = OnDevice(lambda q, k, v: sdpa(q, k, v), compiler="eager")
    assert npu.has_mindiesd() and compiled.check(*qkv(dtype=torch.float16)).calls
    assert "Unsupported torch version" in compiled.site.declined[0]
