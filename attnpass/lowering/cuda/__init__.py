"""The CUDA target: torch's own flash, varlen and FlexAttention kernels."""

from attnpass.lowering.flex import FLEX
from attnpass.lowering.kernel import Target
from attnpass.lowering.sdpa import SDPA
from attnpass.lowering.sliced import SLICED_SDPA

TARGET = Target("cuda", (FLEX, SDPA, SLICED_SDPA))
