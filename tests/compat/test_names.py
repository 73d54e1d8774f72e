"""A private name that torch drops costs only the feature that needs it, and the report says so."""

import pkgutil
import subprocess
import sys

import pytest
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnpass
from attnpass.compat import flex, loops, names
from tests.harness import check, positions, qkv


def chunked(q, k, v):
    i, j = positions(q, k)
    return sdpa(q, k, v, i // 16 == j // 16)


@pytest.fixture
def hide(monkeypatch):
    """Hides a name from attnpass alone. A torch that renamed it would have changed its own uses too."""

    def without(missing):
        def resolve(name):
            if name.replace(":", ".").startswith(missing):
                raise AttributeError(missing)
            return pkgutil.resolve_name(name)

        monkeypatch.setattr(names, "resolve_name", resolve)

    return without


@pytest.mark.parametrize("name", loops.NAMES)
def test_without_the_loop_repair_chunks_are_still_right(name, hide):
    hide(name)
    assert name in "".join(check(chunked, *qkv(150), expect="cpu_flash", compiler="inductor").report.notes)
    assert name in attnpass.explain(chunked)(*qkv(150)).table(width=300)


def test_a_kernel_declines_and_says_what_it_lacks(hide):
    hide(flex.INDEXING)
    (site,) = attnpass.explain(flex_attention, kernels=["unfused"])(*qkv()).sites
    assert site.kernel == "cpu_flash"
    assert site.declined[0].startswith(f"unfused: It needs {flex.INDEXING}")


def test_attnpass_imports_and_compiles_with_all_of_them_deleted():
    deleted = [*loops.NAMES[:2], flex.INDEXING]
    script = f"""
import pkgutil, sys, torch, torch._inductor.codegen.cpp
for owner, name in [(pkgutil.resolve_name(x.rpartition(".")[0]), x.rpartition(".")[2]) for x in {deleted}]:
    delattr(owner, name)
sys.modules["torch.nn.attention.varlen"] = None
import attnpass
print(attnpass.explain(lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x))(torch.ones(1, 1, 9, 8)))
"""
    report = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "cpu_flash" in report
    assert "try_loop_split" in report
