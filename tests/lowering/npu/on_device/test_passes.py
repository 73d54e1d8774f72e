import pytest
from torch.nn.functional import scaled_dot_product_attention as sdpa

from tests.harness import qkv
from tests.lowering.npu.on_device.runs import OnDevice
from tests.support.pages import NPU_PASSES, check_pass_section


@pytest.mark.parametrize("name", NPU_PASSES)
def test_before_and_after_are_what_happens(name):
    check_pass_section(name, "npu")


@pytest.mark.parametrize("writes", [False, True])
def test_absorb_transposes_declines_an_output_that_is_written_in_place(writes):
    def attend(q, k, v):
        # This reshape is a view, so the write reaches attention's own output, which has no other user.
        out = sdpa(q, k, v).transpose(1, 2).reshape(2, 3, 3, 4, 16)
        return out.mul_(2) if writes else out * 2

    compiled = OnDevice(attend)
    compiled.check(*qkv(9))
    assert compiled.site.rewrites == ([] if writes else ["absorb_transposes"])
