"""The CUDA target: a Triton kernel of ours, and torch's flash, varlen and FlexAttention kernels."""

from attnpass.lowering.cuda.flash import GPU_FLASH
from attnpass.lowering.cuda.flex import FLEX
from attnpass.lowering.cuda.sdpa import SDPA
from attnpass.lowering.cuda.varlen import VARLEN
from attnpass.lowering.kernel import Target
from attnpass.lowering.sliced import SLICED_SDPA

TARGET = Target("cuda", (GPU_FLASH, VARLEN, FLEX, SDPA, SLICED_SDPA))
