"""The other tests prove something only if the stand-in is strict."""

import math

import pytest
import torch

from tests.harness import qkv
from tests.lowering.npu.on_device.runs import Run, moved
from tests.lowering.npu.stand_in.reference import IllegalCall


def attend(**options):
    options = {"head_num": 4, "input_layout": "BNSD", **moved(options)}
    return torch.ops.npu.npu_fusion_attention_v3(*moved(qkv(7, 9)), **options)[0].cpu()


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        ("mask shape", {"atten_mask": torch.zeros(2, 1, 1, 9).bool()}),
        ("mask shape", {"atten_mask": torch.zeros(1, 4, 7, 9).bool()}),
        ("mask dtype", {"atten_mask": torch.zeros(7, 9)}),
        ("compressed mask", {"atten_mask": torch.zeros(7, 9).bool(), "sparse_mode": 2}),
        ("window disagrees", {"atten_mask": torch.zeros(7, 9).bool(), "next_tockens": 0}),
        ("pse shape", {"pse": torch.zeros(2, 1, 7, 9)}),
        ("dtypes differ", {"pse": torch.zeros(2, 4, 7, 9).half()}),
        ("heads", {"input_layout": "BSND"}),
    ],
)
def test_an_illegal_call_raises(rule, options):
    with pytest.raises(IllegalCall, match=rule):
        attend(**options)


def test_what_is_undocumented_gives_nan():
    assert attend(atten_mask=torch.ones(7, 9).bool(), inner_precise=2).isnan().all()
    assert attend(pse=torch.zeros(1, 4, 7, 9).index_fill(3, torch.tensor(0), -math.inf)).isnan().all()


@pytest.mark.parametrize("read", [torch.Tensor.cpu, torch.Tensor.tolist, torch.nonzero, lambda x: bool(x.all())])
def test_each_way_to_read_a_value_counts_as_a_sync(read):
    assert Run.of(read, torch.ones(3).to("npu")).syncs == 1
