"""One reading of a fill serves every kernel."""

import math

import pytest
import torch

import attnpass
from attnpass.masks import forms
from attnpass.masks.reading import Fill, Reading
from attnpass.masks.scores import Mask
from attnpass.masks.terms import Axes
from tests.harness import check, padding, qkv
from tests.support.extensions import _unregistered  # noqa: F401


@pytest.mark.parametrize(
    ("fill", "added", "written"),
    [
        (-math.inf, Fill.HIDES, Fill.HIDES),
        (torch.finfo().min, Fill.WEIGHTLESS, Fill.WEIGHTLESS),
        (torch.tensor(-1e9).bfloat16().item(), Fill.ADDED, Fill.WEIGHTLESS),
        (-10000.0, Fill.ADDED, Fill.WRITTEN),
    ],
)
def test_what_a_fill_means(fill, added, written):
    axes = Axes.of(1, 1, 9, 9)
    masks = (Mask(forms.causal(axes), fill=fill, adds_score=adds) for adds in (True, False))
    assert [Reading.of(mask, axes).fill for mask in masks] == [added, written]


def filled(q, k, v, live):
    return (q @ k.mT / 4).masked_fill(~live[:, None, None], -1e9).softmax(-1) @ v


def test_every_kernel_takes_minus_1e9_in_bfloat16():
    @attnpass.register_kernel
    def textbook(query, key, value, scale, mask):
        return (query @ key.mT * scale).masked_fill(~mask, -math.inf).softmax(-1) @ value

    inputs = *qkv(dtype=torch.bfloat16), padding(0, 31)
    for kernel in ("sdpa", "textbook"):
        check(filled, *inputs, expect=kernel, kernels=[kernel])
    assert attnpass.explain(filled, target="npu")(*inputs).sites[0].kernel == "npu_fusion_varlen"
