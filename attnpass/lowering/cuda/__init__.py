"""The CUDA target: a Triton kernel of ours, and torch's fused kernels."""

from attnpass.lowering.as_written import FLEX
from attnpass.lowering.cuda.flash import GPU_FLASH
from attnpass.lowering.cuda.sdpa import SDPA
from attnpass.lowering.kernel import Target
from attnpass.lowering.sliced import SLICED_SDPA
from attnpass.lowering.unfused import UNFUSED

TARGET = Target("cuda", (GPU_FLASH, FLEX, SDPA, SLICED_SDPA, UNFUSED))
