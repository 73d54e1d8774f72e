"""The kernels for Apple MPS."""

from attnpass.lowering.kernel import Target
from attnpass.lowering.mps.flex import FLEX
from attnpass.lowering.mps.hook import legalise_flex_calls
from attnpass.lowering.mps.sdpa import SDPA, SLICED_SDPA
from attnpass.lowering.mps.statistics import ignoring_unread_statistics
from attnpass.lowering.unfused import UNFUSED

_KERNELS = tuple(map(ignoring_unread_statistics, (FLEX, SLICED_SDPA, SDPA, UNFUSED)))
TARGET = Target("mps", _KERNELS, after_decompositions=(legalise_flex_calls,))
