import pytest
import torch

from attnpass.selfcheck import cells
from attnpass.selfcheck.cases import CASES, Case
from attnpass.selfcheck.cells import Verdict


def on_the_npu(case, kernel):
    return cells.run(case, kernel, torch.device("npu"), None)


@pytest.mark.parametrize(
    ("case", "verdict"), [("half, packed, gradients", Verdict.OK), ("flex mask with ~", Verdict.DECLINED)]
)
def test_a_case_passes_or_is_one_that_torch_refuses_here(case, verdict):
    outcome = on_the_npu(case, "npu_fusion_varlen")
    assert outcome.verdict == verdict, outcome.reason


def test_a_device_whose_eager_differs_from_the_cpus_gets_a_note(monkeypatch):
    def attend(q, k, v, _):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=0.1 if q.is_cpu else 0.2)

    monkeypatch.setitem(CASES, "differs", Case(attend))
    outcome = on_the_npu("differs", "sdpa")
    assert (outcome.verdict, "equals eager on this device" in outcome.reason) == (Verdict.OK, True)
