import pytest
import torch

from attnpass.compat import mps as compat_mps
from attnpass.graph.builder import Builder
from attnpass.graph.nodes import example

collect_ignore_glob = [] if compat_mps.has_flex_lowering() else ["test_*.py"]


@pytest.fixture
def shaders():
    """The sources of the shaders that the test builds."""
    from tests.lowering.mps.metal import mps_lowering

    with mps_lowering() as sources:
        yield sources


@pytest.fixture(autouse=True)
def _no_float64(monkeypatch):
    """Metal has none, so attnpass may not bring one into a program."""
    call = Builder.call

    def refusing(self, target, *args, **kwargs):
        node = call(self, target, *args, **kwargs)
        dtypes = [getattr(example(x), "dtype", None) for x in (node, *node.all_input_nodes)]
        is_plan = "plan" in str(target)  # which lives on the host
        assert dtypes[0] != torch.float64 or torch.float64 in dtypes[1:] or is_plan, f"{target} makes a float64 tensor"
        return node

    monkeypatch.setattr(Builder, "call", refusing)
