"""The functions for eager code."""

import contextlib
import re

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import attnpass
from attnpass.entry import sdpa as entry
from tests.harness import assert_same, check, padding, qkv, with_gradients

ours, torchs = attnpass.scaled_dot_product_attention, F.scaled_dot_product_attention


@contextlib.contextmanager
def running(operator, times=None):
    with torch.profiler.profile() as profile:
        yield
    count = sum(
        event.count for event in profile.key_averages() if event.key.removesuffix("_differentiable") == operator
    )
    assert count > 0 if times is None else count == times


@pytest.fixture(autouse=True)
def _nothing_lowered():
    entry._lowered.clear()


@pytest.mark.parametrize(
    ("mask", "settings"),
    [
        (None, {"is_causal": True, "scale": 0.3}),
        (padding(70, 0)[:, None, None], {}),
        (torch.ones(70, 70).tril(-1).bool(), {}),
        (torch.randn(4, 70, 70, requires_grad=True), {}),
    ],
)
def test_sdpa_equals_torchs(mask, settings):
    inputs = *qkv(kv_heads=2, requires_grad=True), mask
    with running("attnpass::attend"):
        got = with_gradients(lambda *x: ours(*x, enable_gqa=True, **settings), *inputs)
    assert_same(got, with_gradients(lambda *x: torchs(*x, enable_gqa=True, **settings), *inputs))


def test_any_number_of_lengths_and_layouts_needs_few_graphs():
    for length in range(1, 60):
        q, k, v = qkv(length, length + length % 3, batch=1 + length % 4)
        q = q.transpose(1, 2).contiguous().transpose(1, 2) if length % 2 else q
        mask = torch.rand(length, k.size(2)) < 0.7
        assert_same(ours(q, k, v, mask), torchs(q, k, v, mask))
    assert sum(map(len, entry._lowered.values())) <= 12


def test_it_follows_options_grad_mode_and_autocast():
    inputs = *qkv(requires_grad=True), padding(70, 9)[:, None, None]
    with torch.no_grad(), running("attnpass::attend"):
        assert not ours(*inputs).requires_grad
    assert ours(*inputs).requires_grad
    with attnpass.use(kernels=["sliced_sdpa"]), running("attnpass::attend_sliced"):
        ours(*inputs)
    with torch.autocast("cpu"):
        assert_same(ours(*inputs), torchs(*inputs))
    with torch.inference_mode():
        assert_same(ours(*qkv()[:1] * 3).shape, inputs[0].shape)


def test_reuse_plans_applies():
    inputs = *qkv(600), torch.rand(600, 600) < 0.5
    ours(*inputs)
    with attnpass.reuse_plans(), running("attnpass::plan", times=1):
        ours(*inputs), ours(*inputs)


@pytest.mark.parametrize(
    "change",
    [
        {"key": torch.randn(2, 4, 70, 9)},
        {"attn_mask": torch.ones(70, 70, dtype=torch.int64)},
        {"attn_mask": torch.ones(3, 70, dtype=torch.bool)},
        {"value": torch.randn(2, 4, 70, 16).half()},
        {"key": torch.randn(2, 3, 70, 16), "value": torch.randn(2, 3, 70, 16)},
        {"query": [1.0]},
        {"dropout_p": 2.0},
        {"is_causal": 1},
        {"scale": "1"},
    ],
)
def test_bad_arguments_get_torchs_error(change):
    good = dict(zip(("query", "key", "value"), qkv(), strict=True))
    ours(**good), ours(**good, is_causal=True), ours(**good, attn_mask=torch.ones(70, 70, dtype=torch.bool))
    with pytest.raises(Exception) as theirs:
        torchs(**good | change)
    with pytest.raises(theirs.type) as error:
        ours(**good | change)
    assert re.sub(r" \(position \d\)", "", str(error.value)) == str(theirs.value)


def test_a_transform_gets_torchs_function():
    q, k, v = qkv()
    assert_same(torch.vmap(ours)(q, k, v), torchs(q, k, v))


def window(b, h, q, k):
    return (q >= k) & (q - k < 9)


def alibi(score, b, h, q, k):
    return score - (q - k) * 0.1


def written_out(q, k, v):
    i, j = torch.arange(q.size(2))[:, None], torch.arange(k.size(2))
    return torchs(q, k, v, torch.where(window(0, 0, i, j), alibi(0, 0, 0, i, j), -torch.inf))


def test_flex_has_gradients_on_the_cpu_for_any_number_of_lengths():
    for length in range(20, 300, 23):
        blocks, inputs = create_block_mask(window, None, None, length, length, "cpu"), qkv(length, requires_grad=True)
        with running("attnpass::attend"):
            got = with_gradients(lambda *x, blocks=blocks: attnpass.flex_attention(*x, alibi, blocks), *inputs)
        assert_same(got, with_gradients(written_out, *inputs))


def test_flex_takes_more_mods_than_the_recompile_limit():
    inputs = qkv(20)
    for factor in range(12):
        mod = eval(f"lambda score, b, h, q, k: score + k * {factor / 50}")
        with running("attnpass::attend"):
            got = attnpass.flex_attention(*inputs, score_mod=mod, return_aux=AuxRequest(lse=True))
        assert_same(got, flex_attention(*inputs, score_mod=mod, return_aux=AuxRequest(lse=True)))


def test_flex_raises_torchs_errors():
    with pytest.raises(ValueError, match="enable_gqa"):
        attnpass.flex_attention(*qkv(kv_heads=2))


def test_inside_a_compiled_model_they_are_ordinary_sites():
    blocks = create_block_mask(window, None, None, 70, 70, "cpu")

    def model(q, k, v):
        return ours(attnpass.flex_attention(q, k, v, block_mask=blocks), k, v, is_causal=True)

    compiled = check(model, *qkv(requires_grad=True), expect="cpu_flash")
    assert [site.spelling for site in compiled.sites] == ["flex", "sdpa"]
