"""flex_attention calls that the shader cannot take as they are written."""

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, flex_attention

import attnpass
from attnpass.lowering.mps.hook import legalise_flex_calls
from tests.harness import Compiled, assert_same, with_gradients
from tests.lowering.mps.attention import LENGTH, OPTIONS, attending, blocks, compare, operands, site_of, tensor

pytestmark = pytest.mark.usefixtures("shaders")


@torch.library.custom_op("attnpass_tests::is_prime", mutates_args=())
def is_prime(number: torch.Tensor) -> torch.Tensor:
    n = int(number)
    return torch.tensor(n > 1 and all(n % d for d in range(2, n)), device=number.device)


is_prime.register_fake(lambda number: torch.empty_like(number, dtype=torch.bool))


def hashed(b, h, q, k):
    return (q * 7919 + k + h) * 104729 % 1000003 < 500000


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize(
    "mask_mod",
    [
        hashed,
        lambda b, h, q, k: is_prime(k) & (k <= q),
        lambda b, h, q, k: (k * 8.3).to(torch.bfloat16) == (q * 8.3).to(torch.bfloat16) + 16,
    ],
    ids=["large_modulus", "custom_op", "rounding"],
)
def test_illegal_mask_is_evaluated_outside(mask_mod, shaders):
    site = site_of(mask_mod, lambda score, b, h, q, k: score.relu())
    assert (site.kernel, site.rewrites) == ("flex", ["relu", "mask_outside_shader"])
    assert len(shaders) == 1


def test_layers_share_a_mask_table_until_its_input_changes():
    levels = tensor(torch.rand(LENGTH))
    mask = blocks(lambda b, h, q, k: levels[k].erf() > 0.4, block_size=128)

    def layers(q, k, v):
        for layer in range(3):
            if layer == 2:
                levels.neg_().add_(1)
            q = flex_attention(q, k, v, block_mask=mask)
        levels.neg_().add_(1)
        return q

    compiled = compare(layers, *operands())
    tables = [node for node in compiled.nodes() if node.target is torch.ops.attnpass.mask_table.default]
    assert [table.meta["example_value"].shape for table in tables] == [(1, 1, 1, LENGTH)] * 2


@pytest.mark.slow
def test_more_captures_than_metal_has_buffers(shaders):
    flags = [tensor(torch.rand(LENGTH) > 0.02) for _ in range(23)]

    def mask_mod(b, h, q, k):
        keep = k <= q
        for flag in flags:
            keep = keep & flag[k]
        return keep

    assert site_of(mask_mod).rewrites == ["mask_outside_shader"]
    flags.pop()
    assert site_of(mask_mod).rewrites == []
    assert shaders[-1].count("[[buffer(") == 31


def test_illegal_bias_goes_to_sdpa():
    site = site_of(
        lambda b, h, q, k: k < q, lambda score, b, h, q, k: score + torch.erf((q - k) / 9), compiler="aot_eager"
    )
    assert site.kernel == "sliced_sdpa"
    assert "aten.erf" in site.declined[0]


def test_warns_when_an_illegal_mod_is_left_to_torch():
    compiled = torch.compile(
        attending(hashed), backend="inductor", options={"post_grad_custom_post_pass": legalise_flex_calls}
    )
    with pytest.warns(attnpass.AttnpassWarning, match="large or unknown number"):
        compiled(*operands())


def test_block_size_that_the_shader_refuses():
    site = compare(attending(lambda b, h, q, k: k <= q + 3, block_size=16), *operands(), compiler="aot_eager").site
    assert site.kernel == "sliced_sdpa"
    assert "multiple of 32" in site.declined[0]


def test_float64_goes_to_sdpa():
    (site,) = attnpass.explain(attending(), target="mps")(*(x.cpu().double() for x in operands())).sites
    assert site.kernel == "sliced_sdpa"
    assert "float64" in site.declined[0]


def test_learned_bias_keeps_its_gradient():
    def attend(q, k, v, bias):
        return flex_attention(q, k, v, lambda score, b, h, q, k: score + bias[k])

    def dense(q, k, v, bias):
        return torch.softmax(q @ k.mT * q.size(-1) ** -0.5 + bias, -1) @ v

    inputs = (*operands(), tensor(torch.randn(LENGTH)).requires_grad_())
    compiled = Compiled(attend, target="mps")
    assert_same(with_gradients(compiled, *inputs), with_gradients(dense, *inputs))
    assert "no backward" in compiled.site.declined[0]


def test_unfused_with_empty_rows_grouped_heads_and_statistics():
    mask = blocks(lambda b, h, q, k: k < q - 3 * b)

    def attend(q, k, v, shift):
        def score_mod(score, b, h, q, k):
            return score.erf() * (k + shift) / 9

        return flex_attention(q, k, v, score_mod, mask, scale=0.5, enable_gqa=True, return_lse=True)

    compiled = compare(attend, *operands(kv_heads=1), 3, dynamic=True, compiler="aot_eager")
    assert compiled.site.kernel == "unfused"


def test_unfused_visits_only_the_listed_blocks():
    mask = BlockMask.from_kv_blocks(
        tensor([[[1, 1]]], dtype=torch.int32), tensor([[[[1, 0], [0, 1]]]], dtype=torch.int32), BLOCK_SIZE=32
    )

    def attend(q, k, v):
        return flex_attention(q, k, v, lambda score, b, h, q, k: score.relu(), mask)

    inputs = operands()
    unfused = Compiled(attend, **{**OPTIONS, "kernels": ["unfused"]})
    assert_same(unfused(*inputs), Compiled(attend, **OPTIONS)(*inputs))
    assert unfused.site.kernel == "unfused"
