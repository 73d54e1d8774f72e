"""The share of skipped tiles, against a count on the dense mask."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

import attnpass
from attnpass import lowering
from attnpass.lowering.kernel import Choice, Kernel, Target
from attnpass.plans.skipping import Skipping
from attnpass.report import measure
from tests.harness import padding, positions, qkv

L, LOWEST = 330, torch.finfo(torch.float32).min
PAD = padding(L, 100, total=L)
IDS = torch.stack([torch.arange(L) // 90, torch.arange(L) // 200])
WINDOWS = torch.tensor([10, 150])[:, None, None]


def counted(visible, queries=L, keys=L, tile=64):
    """(hidden, partial, full) over two batch entries and two heads."""
    visible = visible.expand(2, 2, queries, keys).float()
    some, every = (F.max_pool2d(x, tile, ceil_mode=True) * sign > 0 for x, sign in ((visible, 1), (-visible, -1)))
    return int((~some).sum()), int((some & ~every).sum()), int(every.sum())


def counts(site):
    return site.tiles.hidden, site.tiles.partial, site.tiles.full


def operands(queries=L, keys=None, **options):
    return qkv(queries, keys, heads=2, size=8, **options)


def explained(function, *args, **options):
    (site,) = attnpass.explain(function, **options)(*args).sites
    return site


MASKS = {
    "window and padding": lambda i, j: (j <= i) & (i - j < 70) & PAD[:, None, None],
    "documents": lambda i, j: IDS[:, None, :, None] == IDS[:, None, None],
    "a window for each head": lambda i, j: (i - j).abs() < WINDOWS,
    "a union": lambda i, j: (i // 100 == j // 100) | (j < 3) | ((i * j) % 5000 == 4999),
    "huge ids": lambda i, j: (IDS[0] + (1 << 60))[:, None] == IDS[0] + (1 << 60),
    "an unknown op": lambda i, j: (i - j).cumsum(0) > 0,
    "lowest": lambda i, j: (1 - ((j <= i) & PAD[:, None, None]).float()) * LOWEST,
    "a steep relative bias": lambda i, j: -9.0 * (i - j).abs(),
}


@pytest.mark.parametrize("name", MASKS)
def test_tiles_are_counted_as_on_the_dense_mask(name):
    q, k, v = operands()
    dense = MASKS[name](*positions(q, k))
    site = explained(lambda q, k, v: sdpa(q, k, v, MASKS[name](*positions(q, k))), q, k, v)
    expected = counted(dense if dense.dtype == torch.bool else dense >= -1000)
    assert counts(site) == expected
    assert site.skipped == expected[0] / sum(expected) > 0
    assert not site.tiles.estimated


@pytest.mark.parametrize("kernel", ["cpu_flash", "sliced_sdpa"])
@pytest.mark.parametrize("fill", [-math.inf, LOWEST, -1e4])
def test_many_small_masks_are_counted_together_as_they_are_apart(fill, kernel, monkeypatch):
    i = torch.arange(150)
    visible = (i <= i[:, None]) & (i >= torch.randint(120, (12, 3, 1, 1)))
    inputs = *qkv(150, batch=12, heads=3, size=8), torch.where(visible, 0, fill)
    with monkeypatch.context() as patch:
        patch.delattr(measure, "TileSorter")
        together = explained(lambda *x: sdpa(*x), *inputs, kernels=[kernel])
    monkeypatch.setattr(measure, "_MANY_SLICES", 36)
    assert together.tiles.hidden
    assert together.tiles == explained(lambda *x: sdpa(*x), *inputs, kernels=[kernel]).tiles


def test_a_sink_keeps_an_empty_row_skipped():
    def attend(q, k, v, visible):
        scores = torch.cat([(q @ k.mT).masked_fill(~visible, -1e4), q.new_zeros(2, 2, L, 1)], -1)
        return scores.softmax(-1)[..., :-1] @ v

    assert explained(attend, *operands(), torch.zeros(L, L, dtype=torch.bool)).skipped == 1


@pytest.mark.parametrize("fill", [None, -math.inf, LOWEST, -1e4])
def test_a_mask_that_is_an_input_is_read(fill):
    visible = torch.ones(200, L, dtype=torch.bool).tril(40) & PAD[:, None, None]
    mask = visible if fill is None else torch.zeros(visible.shape).masked_fill(~visible, fill)
    site = explained(lambda *x: sdpa(*x), *operands(200, L), mask)
    assert counts(site) == counted(visible, 200)
    assert site.tiles.skipped == site.tiles.hidden > 0


@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize(
    ("fill", "kernel", "rows"), [(-1e4, "cpu_flash", 2), (LOWEST, "cpu_flash", 0), (LOWEST, "sliced_sdpa", 2)]
)
def test_rows_without_a_key_are_not_skipped_if_the_fill_gives_them_weight(fill, kernel, rows, built):
    visible = torch.ones(256, 256, dtype=torch.bool)
    visible[:128] = False

    def attend(q, k, v, mask):
        return sdpa(q, k, v, torch.where(mask, 0, fill) if built else mask)

    site = explained(attend, *operands(256), visible if built else torch.where(visible, 0, fill), kernels=[kernel])
    assert (site.tiles.hidden, site.tiles.skipped) == (4 * 8, 4 * (8 - 4 * rows))


def test_a_mild_fill_hides_nothing():
    def attend(q, k, v):
        i, j = positions(q, k)
        return (q @ k.mT).masked_fill(j > i, -5).softmax(-1) @ v

    assert explained(attend, *operands()).skipped == 0


def holed(q, k, v):
    i, j = positions(q, k)
    return sdpa(q, k, v, (j < 64) | ((j >= 192) & (j < 256)) & (i >= 0))


def test_each_kernel_is_credited_only_with_what_it_skips(monkeypatch):
    inputs = operands(384)
    shares = {name: explained(holed, *inputs, kernels=[name]).skipped for name in ("cpu_flash", "sliced_sdpa", "sdpa")}
    assert shares == {"cpu_flash": 4 / 6, "sliced_sdpa": 2 / 6, "sdpa": 0}

    theirs = Kernel("theirs", "", lambda *_: Choice(lambda emitter: None, Skipping.UNKNOWN))
    monkeypatch.setitem(lowering.TARGETS, "cpu", Target("cpu", (theirs,)))
    site = explained(holed, *inputs)
    assert (site.kernel, site.skipped, site.tiles.hidden) == ("theirs", None, 4 * 24)


def test_a_preview_counts_for_the_other_devices_kernel():
    site = explained(holed, *operands(384, dtype=torch.float16), target="npu")
    assert (site.kernel, site.skipped, site.tiles.at_most) == ("npu_fusion_varlen", 4 / 6, True)
    site = explained(lambda *x: sdpa(*x, is_causal=True), *operands(256), target="cuda", kernels=["sdpa"])
    assert (site.skipped, site.tiles.at_most) == (6 / 16, True)


@pytest.mark.parametrize(("fill", "skipped"), [(-torch.inf, 10 / 16), (torch.finfo().min, 6 / 16)])
def test_gpu_flash_visits_all_tiles_for_rows_that_average(fill, skipped):
    def left_padded(q, k, v):
        i, j = torch.arange(256)[:, None], torch.arange(256)
        return (q @ k.mT).masked_fill((j > i) | (j < 64), fill).softmax(-1) @ v

    site = explained(left_padded, *operands(256), target="cuda")
    assert (site.kernel, site.skipped) == ("gpu_flash", skipped)


def test_flex_skips_the_blocks_that_are_not_listed():
    def mask_mod(b, h, q, k):
        return (k <= q) & PAD[b, k]

    blocks = create_block_mask(mask_mod, 2, None, L, L, device="cpu")
    visible = torch.ones(L, L, dtype=torch.bool).tril() & PAD[:, None, None]
    assert counts(explained(lambda *x: flex_attention(*x, block_mask=blocks), *operands())) == counted(visible)
    # A mod that cannot be expressed stays with flex, whose lists can still be read.
    site = explained(lambda *x: flex_attention(*x, lambda s, *_: s.relu(), blocks), *operands())
    assert (site.kernel, site.tiles.size) == ("flex", (128, 128))
    assert site.tiles.skipped == counted(visible, tile=128)[0]


def padded(q, k, v, pad):
    return sdpa(q, k, v, pad[:, None, None])


def test_dynamic_lengths():
    def attend(q, k, v, pad):
        torch._dynamo.graph_break()
        i, j = positions(q, k)
        return sdpa(q, k, v, (j <= i + k.size(2) - q.size(2)) & pad[:, None, None])

    q, k, v = operands(130, L)
    pad = PAD.clone()
    for tensor, dim in ((q, 2), (k, 2), (v, 2), (pad, 1)):
        torch._dynamo.maybe_mark_dynamic(tensor, dim)
    site = explained(attend, q, k, v, pad)
    assert site.mask == "causal (bottom-right), key padding"
    assert counts(site) == counted(torch.ones(130, L, dtype=torch.bool).tril(200) & PAD[:, None, None], 130)


def test_a_graph_that_is_called_several_times_adds_up():
    def model(q, k, v):
        for pad in (PAD, padding(10, 10, total=L)):
            torch._dynamo.graph_break()
            q = padded(q, k, v, pad)
        return q

    site = explained(model, *operands())
    assert (site.tiles.calls, site.tiles.skipped, site.tiles.total) == (2, 12 * (4 + 10), 2 * 4 * 36)


def test_sites_in_subgraphs():
    region = torch.compiler.nested_compile_region(padded)

    def model(q, k, v, pad, flag):
        q = checkpoint(lambda q: padded(q, k, v, pad).add_(1), q, use_reentrant=False)
        q = region(region(q, k, v, pad), k, v, pad | True)
        return torch.cond(flag, padded, lambda q, k, v, _: sdpa(q, k, v), (q, k, v, pad))

    sites = attnpass.explain(model)(*operands(requires_grad=True), PAD, torch.tensor(True)).sites
    assert [(site.skipped, site.unmeasured) for site in sites] == [
        (1 / 3, ""),
        (1 / 6, ""),
        (1 / 3, ""),
        (None, "The site has not run."),
    ]


def test_a_mask_is_measured_as_each_site_saw_it():
    def model(q, k, v, pad):
        first = padded(q, k, v, pad)
        pad[:, 64:] = False
        chosen = first[:, 0, :, 0].argsort(-1) >= 0  # needs the first attention's result
        return padded(q, k, v, pad & chosen)

    sites = attnpass.explain(model)(*operands(), PAD.clone()).sites
    assert [site.skipped for site in sites] == [1 / 3, 5 / 6]


def test_a_mask_from_vmap_under_inference_mode():
    def attend(q, k, v, ids):
        rows = torch.vmap(lambda own: (ids == own).cumsum(0) > 0)(ids)  # cumsum keeps it from being lifted
        return sdpa(q, k, v, rows)

    with torch.inference_mode():
        site = explained(attend, *operands(), IDS[0].clone())
    assert counts(site) == counted(IDS[0][:, None] <= IDS[0])


def test_a_call_with_unknown_effects_is_not_repeated():
    calls = []

    @torch.compiler.allow_in_graph
    def effect(pad):
        calls.append(type(pad))
        return pad.clone()

    def model(q, k, v, pad):
        return padded(q, k, v, pad), padded(q, k, v, effect(pad))

    plain, behind = attnpass.explain(model)(*operands(), PAD).sites
    assert calls.count(torch.Tensor) == 1
    assert (plain.skipped, behind.skipped) == (1 / 3, None)
    assert "depends on effect" in behind.unmeasured


def test_a_costly_mask_is_sampled_and_says_so(monkeypatch):
    monkeypatch.setattr(measure, "WORK", 1)

    def attend(q, k, v):
        i, j = positions(q, k)
        return sdpa(q, k, v, (i ^ j) < 128)

    report = attnpass.explain(attend)(*operands(256))
    assert (report.sites[0].skipped, report.sites[0].tiles.estimated) == (0.5, True)
    assert "~50%" in str(report)


@pytest.mark.parametrize(
    ("make", "warned"),
    [
        (lambda pad, given: given, True),
        (lambda pad, given: pad[:, None, None].float(), True),
        (lambda pad, given: given + torch.arange(L) * 0.3, True),
        (lambda pad, given: given * 0, False),
        (lambda pad, given: given - 1, False),
        (lambda pad, given: given.bool(), False),
    ],
)
def test_a_float_mask_of_zeros_and_ones_is_pointed_out(make, warned):
    site = explained(lambda q, k, v, *data: sdpa(q, k, v, make(*data)), *operands(), PAD, torch.ones(L, L).tril())
    assert ["hides nothing" in warning for warning in site.warnings] == [True] * warned
