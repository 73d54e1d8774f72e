"""The kernels for Ascend NPUs."""

from attnpass.compat import npu
from attnpass.lowering.as_written import FLEX
from attnpass.lowering.kernel import Target
from attnpass.lowering.npu.fusion import NPU_FUSION_ATTENTION
from attnpass.lowering.npu.mindie import NPU_MINDIESD
from attnpass.lowering.npu.varlen import NPU_FUSION_VARLEN
from attnpass.lowering.sdpa import SDPA
from attnpass.lowering.sliced import SLICED_SDPA


def _default_compiler() -> str:
    """torch_npu adapts Inductor to the NPU, but generates its kernels with triton-ascend."""
    npu.torch_npu()
    return "inductor" if npu.has_triton_ascend() else "eager"


TARGET = Target(
    "npu", (NPU_MINDIESD, NPU_FUSION_VARLEN, NPU_FUSION_ATTENTION, FLEX, SDPA, SLICED_SDPA), _default_compiler
)
