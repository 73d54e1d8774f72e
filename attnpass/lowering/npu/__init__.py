"""The kernels for Ascend NPUs."""

from attnpass.lowering.flex import FLEX
from attnpass.lowering.kernel import Target
from attnpass.lowering.sdpa import SDPA
from attnpass.lowering.sliced import SLICED_SDPA

TARGET = Target("npu", (FLEX, SDPA, SLICED_SDPA))
