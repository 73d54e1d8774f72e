"""Inductor reuses buffers whose size comes from data in our graphs, and keeps its own rule in others."""

import pytest
import torch
from torch._inductor.codegen.wrapper import EfficientPeakEstimate
from torch._inductor.utils import run_and_get_code
from torch.nn.functional import scaled_dot_product_attention as sdpa


@pytest.mark.parametrize("from_data", [True, False])
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
@torch._inductor.config.patch(force_disable_caches=True)
def test_only_our_packed_buffers_are_reused_at_the_peak(monkeypatch, from_data):
    def layers(x, keep, up, down):
        x = sdpa(x, x, x)[0, 0]
        x = x[keep] if from_data else x
        return x @ up @ down @ down[:8] @ down[8:16] @ up @ down

    def wide_buffers(backend):
        out, (code,) = run_and_get_code(torch.compile(layers, backend=backend), *inputs)
        torch.testing.assert_close(out, layers(*inputs))
        return code.count(", 48), (48, 1), torch.float32)")

    monkeypatch.setattr(EfficientPeakEstimate, "peak_between", lambda *_: 1 << 60)
    inputs = torch.randn(1, 1, 20, 8), torch.arange(20) % 3 > 0, torch.randn(8, 48) / 8, torch.randn(48, 8) / 8
    assert [wide_buffers("attnpass"), wide_buffers("inductor")] == [1 if from_data else 2, 2]
