"""The CUDA target: torch's own flash, varlen and FlexAttention kernels."""

from attnpass.lowering.cuda.flex import FLEX
from attnpass.lowering.cuda.sdpa import SDPA
from attnpass.lowering.cuda.varlen import VARLEN
from attnpass.lowering.kernel import Target
from attnpass.lowering.sliced import SLICED_SDPA

TARGET = Target("cuda", (VARLEN, FLEX, SDPA, SLICED_SDPA))
