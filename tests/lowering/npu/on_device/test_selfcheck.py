import torch

from attnpass.selfcheck import cells
from attnpass.selfcheck.cases import CASES, Case
from attnpass.selfcheck.cells import Verdict


def on_the_npu(case, kernel):
    return cells.run(case, kernel, torch.device("npu"), None)


def test_a_vendor_kernel_passes():
    assert on_the_npu("half, packed, gradients", "npu_fusion_varlen") == cells.Outcome(Verdict.OK)


def test_a_case_that_torch_refuses_here_is_no_crash(monkeypatch):
    def attend(*_):
        raise ValueError("Not on this device.")

    monkeypatch.setitem(CASES, "refused", Case(attend))
    outcome = on_the_npu("refused", "sdpa")
    assert (outcome.verdict, "Not on this device" in outcome.reason) == (Verdict.DECLINED, True)


def test_a_device_whose_eager_differs_from_the_cpus_gets_a_note(monkeypatch):
    def attend(q, k, v, _):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=0.1 if q.is_cpu else 0.2)

    monkeypatch.setitem(CASES, "differs", Case(attend))
    outcome = on_the_npu("differs", "sdpa")
    assert (outcome.verdict, "equals eager on this device" in outcome.reason) == (Verdict.OK, True)
