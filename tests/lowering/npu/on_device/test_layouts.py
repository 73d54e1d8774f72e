import pytest
import torch.nn.functional as F
from expecttest import assert_expected_inline

from attnpass.lowering.npu import TARGET
from tests.harness import Compiled, padding, qkv
from tests.lowering.npu.on_device.runs import OnDevice
from tests.lowering.npu.stand_in import vendor

sdpa = F.scaled_dot_product_attention


def token_major(q, k, v, live=None):
    mask = None if live is None else live[:, None, None]
    return sdpa(q.transpose(1, 2), k.transpose(1, 2), v.permute(0, 2, 1, 3), mask).transpose(1, 2).flatten(2)


def steps(compiled):
    return "\n".join(str(getattr(x.target, "__name__", x.target)) for x in compiled.nodes() if x.op.startswith("call"))


@pytest.mark.parametrize("live", [None, padding(3, 3, total=4), padding(4, 1, total=4)])
def test_as_many_tokens_as_heads(live):
    def head_major(q, k, v, live):
        return sdpa(q, k, v, None if live is None else live[:, None, None])

    for attention, layout in ((token_major, "BSND"), (head_major, "BNSD")):
        run = OnDevice(attention, compiler="eager").check(*qkv(4, heads=4, requires_grad=True), live)
        assert run.call.input_layout == ("TND" if live is not None and live[0, 3] else layout)


def test_transposes_are_absorbed():
    compiled = OnDevice(token_major)
    compiled.check(*qkv(4, heads=6))
    assert compiled.site.rewrites == ["absorb_transposes"]
    assert_expected_inline(
        steps(compiled),
        """\
npu_fusion_attention_v3.default
getitem
permute
permute
reshape""",
    )


def test_a_transposed_output_that_is_also_used_as_it_is_keeps_its_strides():
    def attention(q, k, v):
        out = sdpa(q, k, v)
        return out.transpose(1, 2).contiguous(), out.view(-1)

    compiled = OnDevice(attention)
    compiled.check(*qkv(9))
    assert compiled.site.rewrites == []


def test_a_write_between_the_transpose_and_attention_is_seen():
    def attention(q, k, v):
        q = q.clone()
        transposed = q.transpose(1, 2)
        q.mul_(2)
        return sdpa(transposed, k.transpose(1, 2), v.transpose(1, 2)).permute(2, 0, 3, 1).contiguous().add_(1)

    assert OnDevice(attention).check(*qkv(4, heads=6, requires_grad=True)).forms == {("BSND", 0)}


def test_an_old_chip_stays_on_sdpa():
    vendor.chip.version = 200
    compiled = OnDevice(token_major)
    assert compiled.check(*qkv(9)).calls == []
    assert compiled.site.kernel == "sdpa"


def test_tensors_on_the_cpu_are_not_given_to_the_npu():
    compiled = Compiled(token_major, target="npu")
    compiled(*qkv(9))
    assert compiled.site.kernel == "sdpa"
    assert any("tensors are on cpu" in reason for reason in compiled.site.declined)


@pytest.mark.parametrize(("installed", "compiler"), [(True, "inductor"), (False, "eager")])
def test_inductor_takes_the_graph_only_with_triton_ascend(installed, compiler, tmp_path, monkeypatch):
    if installed:
        (tmp_path / "triton_ascend-3.2.dist-info").mkdir()
        (tmp_path / "triton_ascend-3.2.dist-info" / "METADATA").write_text("Name: triton-ascend\nVersion: 3.2\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert TARGET.default_compiler() == compiler
