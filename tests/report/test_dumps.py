"""The files under dump_dir."""

import ast
import base64
import io
import json
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from html.parser import HTMLParser

import pytest
import torch
from PIL import Image, ImageColor
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnpass
from attnpass.compat import mps as compat_mps
from attnpass.report import dumps, probe
from attnpass.report.pictures import COLOURS, Ink
from tests.harness import Compiled, assert_same, padding, positions, qkv


def grouped_query(q, k, v, pad):
    i, j = positions(q, k)
    return sdpa(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), ~(j > i) & pad[:, None, None])


def inputs(length=256):
    return *qkv(length, kv_heads=2, size=8), padding(length, 70, total=length)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def pictures(folder):
    found = re.findall(r'src="data:image/png;base64,([^"]+)"', (folder / "report.html").read_text())
    return [Image.open(io.BytesIO(base64.b64decode(data))).convert("RGB") for data in found]


def ink_at(image, query, key):
    """The position is given as shares of the lengths."""
    pixel = image.getpixel((int(key * image.width), int(query * image.height)))
    return next(ink for ink, colour in COLOURS.items() if ImageColor.getrgb(colour) == pixel)


def test_each_pass_that_changes_the_code_gets_a_file(tmp_path):
    Compiled(grouped_query, dump_dir=tmp_path, kernels=["sdpa"])(*inputs())
    folder = tmp_path / "graph_000"
    files = ["0_before.py", "1_logical_not.py", "2_undo_repeat_kv.py", "3_after.py"]
    assert names(folder) == [*files, "report.html", "report.json"]
    codes = [ast.unparse(ast.parse((folder / name).read_text())) for name in files]
    assert ["logical_not" in code for code in codes[:2]] == [False, True]
    assert ["enable_gqa=True" in code for code in codes] == [False, False, True, True]
    assert re.search(r'class="added">\+[^<]*torch\.logical_not', (folder / "report.html").read_text())


@pytest.mark.skipif(not compat_mps.has_flex_lowering(), reason="needs FlexAttention on MPS")
def test_mod_bodies_are_shown_as_written_and_as_legalised(tmp_path):
    blocks = create_block_mask(lambda b, h, q, k: ~(k > q) ^ (k == 3), None, None, 128, 128, device="cpu")
    attnpass.explain(lambda *x: flex_attention(*x, block_mask=blocks), target="mps", dump_dir=tmp_path)(*qkv(128))
    codes = {path.stem[2:]: ast.unparse(ast.parse(path.read_text())) for path in tmp_path.glob("graph_000/*.py")}
    assert "~gt" in codes["before"]
    assert "torch.logical_not(gt)" in codes["logical_not"]
    assert "class mask_mod" in codes["mps_mods"]
    assert "xor" in (tmp_path / "graph_000/report.html").read_text()
    assert "bitwise_xor" not in codes["mps_mods"]


def test_pictures_come_from_the_first_run_only(tmp_path, monkeypatch):
    compiled, arguments = Compiled(grouped_query, dump_dir=tmp_path), inputs()
    compiled(*arguments)
    whole, short = pictures(tmp_path / "graph_000")
    places = [(0.9, 0.6), (0.1, 0.9), (0.45, 0.3), (0.3, 0.45)]
    assert [ink_at(whole, *x) for x in places] == [Ink.FULL, Ink.SKIPPED, Ink.PARTIAL, Ink.PARTIAL_HIDDEN]
    assert ink_at(short, 0.9, 0.6) == Ink.SKIPPED
    assert json.loads((tmp_path / "graph_000/report.json").read_text()) == compiled.report.to_dict()
    monkeypatch.setattr(probe.Probe, "run", None)
    assert_same(compiled(*arguments), grouped_query(*arguments))


def test_hidden_tiles_that_the_kernel_computes_have_their_own_colour(tmp_path):
    Compiled(grouped_query, dump_dir=tmp_path, kernels=["sdpa"])(*inputs())
    assert ink_at(pictures(tmp_path / "graph_000")[0], 0.1, 0.9) == Ink.COMPUTED


def test_a_dump_changes_neither_the_graph_nor_the_program(tmp_path):
    def step(q, k, v, cache):
        cache.add_(1)
        keep = (positions(q, k)[1] < cache) & (torch.rand(k.size(2)) < 0.9)
        return sdpa(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), keep[None])

    def run(**options):
        torch.compiler.reset()
        torch.manual_seed(0)
        compiled, cache = Compiled(step, dynamic=True, **options), torch.tensor(9)
        outputs = [compiled(*qkv(length, kv_heads=2), cache) for length in (70, 90)]
        return [graph.code for graph in compiled.graphs], [*outputs, cache, torch.rand(3)], compiled.site.skipped

    (plain_code, plain, _), (code, dumped, skipped) = run(), run(dump_dir=tmp_path)
    assert (code, skipped) == (plain_code, 0.5)
    assert all(map(torch.equal, dumped, plain))


def test_the_pieces_of_a_ddp_graph_are_measured_on_real_values(tmp_path):
    class Block(nn.Linear):
        def forward(self, x, pad):
            x = super().forward(x)
            return sdpa(x, x, x, pad[:, None, None])

    class Model(nn.ModuleList):
        def forward(self, x, pad):
            return self[1](self[0](x, pad), pad)

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(Model([Block(600, 600), Block(600, 600)]), bucket_cap_mb=1)
        compiled = Compiled(model, fullgraph=False, dump_dir=tmp_path)
        compiled(torch.randn(2, 1, 128, 600), padding(128, 9, total=128))
    finally:
        torch.distributed.destroy_process_group()
    assert [site.skipped for site in compiled.sites] == [1 / 4] * 2
    assert names(tmp_path)[:2] == ["graph_000_rank0", "graph_001_rank0"]


def test_a_mask_of_100k_tokens_is_drawn_in_bounded_memory(tmp_path):
    length = 100_000
    ids = torch.arange(length) // 25_000

    def attend(x):
        i, j = positions(x, x)
        return sdpa(x, x, x, (j <= i) & (i - j < 1024) & (ids[:, None] == ids))

    compiled = Compiled(attend, compiler="eager", dump_dir=tmp_path)
    with torch.profiler.profile(profile_memory=True) as profile:
        compiled(torch.randn(1, 1, length, 1))
    changes = sorted(
        (x.start_ns(), x.nbytes()) for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"
    )
    peak = torch.tensor([size for _, size in changes]).cumsum(0).max()
    assert 1 << 20 < peak < 96 << 20  # the mask alone would take 10 GB
    assert not compiled.site.tiles.estimated
    assert compiled.site.tiles.total == 1563**2
    assert 0.989 < compiled.site.skipped < 0.99
    (picture,) = pictures(tmp_path / "graph_000")
    assert [ink_at(picture, *x) for x in ((0.6, 0.6), (0.9, 0.1))] == [Ink.PARTIAL, Ink.SKIPPED]


def test_folders_are_never_shared(tmp_path):
    (tmp_path / "graph_007").mkdir()  # from an earlier run, whose other folders were deleted
    with ThreadPoolExecutor(8) as pool:
        folders = sorted(pool.map(dumps._new_folder, [tmp_path] * 16))
    assert [folder.name for folder in folders] == [f"graph_{number:03}" for number in range(8, 24)]


def test_a_failing_compiler_leaves_its_dump(tmp_path, monkeypatch):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", None)
    with pytest.raises(BackendCompilerFailed):
        Compiled(grouped_query, compiler="inductor", dump_dir=tmp_path)(*inputs())
    (site,) = json.loads((tmp_path / "graph_000/report.json").read_text())["sites"]
    assert (site["kernel"], site["unmeasured"]) == ("cpu_flash", "The site has not run.")


def test_a_folder_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(BackendCompilerFailed, match=re.escape(f"Cannot write to the dump_dir {tmp_path / 'file'}")):
        Compiled(grouped_query, dump_dir=tmp_path / "file")(*inputs())

    # Once the program is running, losing the folder costs only the dump.
    monkeypatch.setattr(probe.Probe, "run", lambda *_: shutil.rmtree(tmp_path / "graph_000"))
    arguments = inputs()
    with pytest.warns(attnpass.AttnpassWarning, match=re.escape(str(tmp_path / "graph_000"))):
        assert_same(Compiled(grouped_query, dump_dir=tmp_path)(*arguments), grouped_query(*arguments))


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


NAME = "<script>alert(1)<script> & {{ 7 * 7 }}"


class Layer(nn.Module):
    def forward(self, x):
        return sdpa(x, x, x, is_causal=len("</pre><iframe src=x>") > 0)


@pytest.fixture(scope="module")
def marked_up(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("dumps"), nn.Sequential()
    model.add_module(NAME, Layer())
    attnpass.explain(lambda x: model(x), dump_dir=folder)(qkv()[0])
    return folder / "graph_000/report.html"


def test_the_page_is_self_contained_and_users_text_stays_text(marked_up):
    page = Page(marked_up.read_text())
    assert not page.tags & {"script", "iframe"}
    assert f"model.{NAME}" in page.text
    assert "</pre><iframe src=x>" in page.text
    assert {link[:5] for link in page.links} == {"data:", "#site"}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_shows_the_tiles(marked_up, tmp_path):
    flags = ["--headless", "--disable-gpu", "--no-first-run"]
    flags += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    flags += [f"--user-data-dir={tmp_path}", f"--screenshot={tmp_path / 'page.png'}", "--window-size=1200,1400"]
    subprocess.run(["chromium", *flags, marked_up.as_uri()], check=True, capture_output=True, timeout=60)
    pixels = {colour: count for count, colour in Image.open(tmp_path / "page.png").convert("RGB").getcolors(1 << 20)}
    assert all(pixels[ImageColor.getrgb(COLOURS[ink])] > 2000 for ink in (Ink.FULL, Ink.PARTIAL, Ink.SKIPPED))
