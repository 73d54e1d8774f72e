"""Runs a function for the CUDA target, on a GPU if there is one, and compares it with eager on the CPU."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

import attnpass
from tests.harness import Compiled, assert_same, with_gradients

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a CUDA device")


def moved(values, to=DEVICE):
    return tree_map_only(torch.Tensor, lambda x: x.detach().to(to).requires_grad_(x.requires_grad), values)


class OnCuda(Compiled):
    def __init__(self, function, kernel=None, **options):
        # A GPU takes the default path. Without one, Inductor would write kernels for the CPU.
        defaults = {"compiler": None if ON_GPU else "eager", "target": "cuda", "kernels": [kernel or "sdpa"]}
        super().__init__(function, **defaults | options)
        self.eager, self.kernel = function, kernel or "sdpa"

    def check(self, *args):
        """Assert that the kernel took every site, and that outputs and gradients equal eager's."""
        got = moved(with_gradients(self, *moved(args)), "cpu")
        assert {site.kernel for site in self.sites} == {self.kernel}, self.report
        # The CPU's fused kernel has a gradient of its own on rows that are all finfo.min.
        with sdpa_kernel(SDPBackend.MATH):
            assert_same(got, with_gradients(self.eager, *args))
        return self


def refusal(function, kernel, *args):
    """Why the kernel does not take the function's one site, although it is asked for."""
    (site,) = attnpass.explain(function, target="cuda", kernels=[kernel])(*moved(args)).sites
    assert site.kernel != kernel
    return next(reason for reason in site.declined if reason.startswith(f"{kernel}: "))


def indices(query, key):
    return torch.arange(query.size(-2), device=query.device)[:, None], torch.arange(key.size(-2), device=key.device)


def documents(*rows):
    """Document ids, from each batch entry's lengths."""
    return torch.stack([torch.arange(len(row)).repeat_interleave(torch.tensor(row)) for row in rows])


def same_document(ids):
    return ids[:, None, :, None] == ids[:, None, None, :]


def hidden_by(spelling, fill, q, k, v, keep):
    """Attention in each way of hiding a key."""
    fill = torch.finfo(q.dtype).min if fill == "lowest" else fill
    if spelling == "boolean":
        return F.scaled_dot_product_attention(q, k, v, keep)
    added = torch.zeros(keep.shape, dtype=q.dtype, device=q.device).masked_fill(~keep, fill)
    if spelling == "sdpa":
        return F.scaled_dot_product_attention(q, k, v, added)
    scores = q @ k.mT / math.sqrt(q.size(-1))
    return (scores + added if spelling == "added" else scores.masked_fill(~keep, fill)).softmax(-1) @ v


@contextlib.contextmanager
def no_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
