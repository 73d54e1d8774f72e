"""The kernels for Apple MPS."""

from attnpass.lowering.flex import FLEX
from attnpass.lowering.kernel import Target
from attnpass.lowering.sdpa import SDPA
from attnpass.lowering.sliced import SLICED_SDPA

TARGET = Target("mps", (FLEX, SDPA, SLICED_SDPA))
