"""The report as a table and as JSON."""

import importlib
import json
from dataclasses import replace

import pytest
import torch
from expecttest import assert_expected_inline
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnpass
from tests.harness import padding, positions, qkv


class Attention(nn.Module):
    def __init__(self, window):
        super().__init__()
        self.window = window

    def forward(self, x, pad):
        i, j = positions(x, x)
        return sdpa(x, x, x, ~(j > i) & (i - j < self.window) & pad[:, None, None])


class Model(nn.Module):
    def __init__(self, name="self_attention_with_a_long_name"):
        super().__init__()
        self.name = name
        self.transformer_blocks = nn.ModuleList(nn.ModuleDict({name: Attention(x)}) for x in (64, 64, 999, 64))

    def forward(self, x, pad):
        for block in self.transformer_blocks:
            x = block[self.name](x, pad)
        x = sdpa(x.double(), x.double(), x.double(), pad[:, None, None].double())
        return (x @ x.mT).softmax(-2) @ x


def explained(model, **options):
    report = attnpass.explain(model, **options)(qkv(256, heads=1)[0], padding(256, 100, total=256))
    for site in report.sites:
        site.source.line = 10  # so that the goldens outlast edits above
    report.notes.clear()  # which hold this file's path
    return report


@pytest.fixture(scope="module")
def report():
    return explained(Model())


def test_80_columns(report, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert_expected_inline(
        str(report),
        """\
#    sites    source                   mask             kernel       skipped
---  -------  -----------------------  ---------------  -----------  ---------
1    3        transformer_blocks.      causal, window   cpu_flash    66%
              {0-1,3}.self_attention_  64, key padding
              with_a_long_name
              test_table.py:10
2    1        transformer_blocks.2.    causal, key      cpu_flash    47%
              self_attention_with_a_   padding
              long_name
              test_table.py:10
3    1        test_table.py:10         key bias         sliced_sdpa  0%
4    1        test_table.py:10         not analysed     none         -

1. 3 sdpa sites
   rewrites: logical_not
   proven:   causal, window 64
   checked:  key padding (from pad)
   tiles:    63 hidden, 33 partial, 0 full (64x64)

2. 1 sdpa site
   rewrites: logical_not
   proven:   causal
   checked:  key padding (from pad)
   tiles:    15 hidden, 8 partial, 9 full (64x64)

3. 1 sdpa site
   warning:  The float mask holds only zeros and ones. It is added to the
             scores, so it hides nothing. To hide keys, pass it as booleans.
   rewrites: drop_full_mask
   checked:  key bias (from pad); whether the mask hides anything
   tiles:    0 hidden, 0 partial, 32 full (64x64)
   declined: cpu_flash: The kernel computes in float32, which is too narrow for
             torch.float64.

4. 1 manual site
   declined: The softmax is not over the keys that the second product sums over.""",
    )


def test_a_wide_terminal(report):
    assert_expected_inline(
        report.table(116).partition("\n\n")[0],
        """\
#    sites    source                           spelling    mask                    kernel       skipped
---  -------  -------------------------------  ----------  ----------------------  -----------  ---------
1    3        transformer_blocks.{0-1,3}.      sdpa        causal, window 64, key  cpu_flash    66%
              self_attention_with_a_long_name              padding
              test_table.py:10
2    1        transformer_blocks.2.            sdpa        causal, key padding     cpu_flash    47%
              self_attention_with_a_long_name
              test_table.py:10
3    1        test_table.py:10                 sdpa        key bias                sliced_sdpa  0%
4    1        test_table.py:10                 manual      not analysed            none         -""",
    )


def test_a_terminal_too_narrow_for_columns(report):
    assert_expected_inline(
        report.table(44).partition("\n\n")[0],
        """\
1. 3 sdpa sites
   source:   transformer_blocks.{0-1,3}.
             self_attention_with_a_long_name
             test_table.py:10
   mask:     causal, window 64, key padding
   kernel:   cpu_flash
   skipped:  66%
   rewrites: logical_not
   proven:   causal, window 64
   checked:  key padding (from pad)
   tiles:    63 hidden, 33 partial, 0 full
             (64x64)""",
    )


def test_no_line_is_too_long_and_nothing_is_cut(report):
    for width in range(24, 150):
        table = report.table(width)
        assert max(map(len, table.splitlines())) <= width
        assert "toonarrowfortorch.float64." in "".join(table.split())


def test_layers_that_skip_differently_share_a_row(report):
    first, second = report.sites[:2]
    other = replace(second, tiles=replace(second.tiles, skipped=second.tiles.total - 1))
    assert "66-97%" in attnpass.Report([first, other]).table(120)


def test_to_dict_is_json(report):
    found = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert found == report.to_dict()
    assert (
        found["sites"][0].pop("source").startswith(f"transformer_blocks.0.self_attention_with_a_long_name ({__file__}:")
    )
    assert_expected_inline(
        json.dumps(found["sites"][0], indent=1),
        """\
{
 "via": "",
 "spelling": "sdpa",
 "mask": "causal, window 64, key padding",
 "rewrites": [
  "logical_not"
 ],
 "kernel": "cpu_flash",
 "declined": [],
 "proven": [
  "causal",
  "window 64"
 ],
 "checked": [
  "key padding (from pad)"
 ],
 "warnings": [],
 "advice": "",
 "skipped": 0.65625,
 "tiles": {
  "size": [
   64,
   64
  ],
  "hidden": 21,
  "partial": 11,
  "full": 0,
  "skipped": 21,
  "at_most": false,
  "estimated": false,
  "calls": 1,
  "total": 32
 },
 "unmeasured": ""
}""",
    )


def test_a_name_cannot_control_the_terminal():
    table = explained(Model("a b(c)\x1b[2J\n")).table(200)
    assert "\x1b" not in table
    assert "transformer_blocks.{0-1,3}.a b(c)" in table


def test_a_reason_that_the_spelling_gives_away_is_not_printed():
    report = explained(Model(), kernels=["flex", "sdpa"])
    assert "not a flex_attention call" in report.sites[0].declined[0]
    assert "flex" not in str(report)


def test_no_attention_comes_with_likely_causes():
    assert_expected_inline(
        attnpass.explain(nn.Linear(2, 2))(torch.ones(2)).table(80),
        """\
No attention was found. Likely causes:
- The attention runs outside the compiled graphs, behind a graph break (see
  TORCH_LOGS=graph_breaks).
- It is a call into another library's kernel; select the model's "sdpa", "eager"
  or "native" implementation.
- It has no softmax, as in linear attention, or its softmax is written out with
  exp and sum.""",
    )
    assert "made no graph" in attnpass.explain(lambda x: x)(1).table(200)


LIBRARY = """\
import torch

def shared_wrapper(x):
    return torch.nn.functional.scaled_dot_product_attention(x, x, x)

class Layer(torch.nn.Module):
    def forward(self, x):
        return shared_wrapper(x)
"""


def test_the_source_is_the_users_line_or_else_the_librarys_layer(tmp_path, monkeypatch):
    file = tmp_path / "site-packages" / "some_library.py"
    file.parent.mkdir()
    file.write_text(LIBRARY)
    monkeypatch.syspath_prepend(file.parent)
    layer = importlib.import_module("some_library").Layer()

    def model(x):
        return layer(x)

    (ours,), (theirs,) = (attnpass.explain(x)(qkv()[0]).sites for x in (model, layer))
    assert (ours.source, ours.source.via) == (f"layer ({__file__}:{model.__code__.co_firstlineno + 1})", f"{file}:8")
    assert (theirs.source, theirs.source.via) == (f"{file}:8", "")


def test_a_group_names_no_layer_that_does_not_exist():
    class Layer(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.scaled_dot_product_attention(x, x, x)

    stages = torch.nn.Sequential(*(torch.nn.Sequential(*(Layer() for _ in range(depth))) for depth in (1, 3)))
    assert "some of {0-1}.{0-2}" in attnpass.explain(stages)(torch.randn(1, 1, 8, 8)).table(200)
