"""What a kernel and a target are."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch.fx import Graph, Node

from attnpass.masks.emit import Emitter
from attnpass.site import Site


@dataclass(frozen=True)
class Attended:
    """A kernel's results: [batch, head, query, feature], and per row in natural units where the site wants them."""

    out: Node
    log_sum_exp: Node | None = None
    row_max: Node | None = None


class Skipping(enum.Enum):
    """Which of a mask's hidden tiles a kernel leaves out."""

    NONE = enum.auto()
    TILES = enum.auto()  # every hidden tile
    SLICES = enum.auto()  # those before the first and after the last key that a block of queries sees in any head
    UNLISTED = enum.auto()  # the blocks that a BlockMask does not list
    SOME = enum.auto()  # hidden tiles, as far as a kernel that we cannot see into manages
    UNKNOWN = enum.auto()


def skips_as_written(site: Site) -> Skipping:
    """What torch's own kernel for the call leaves out."""
    if site.spelling == "flex":
        return Skipping.UNLISTED
    return Skipping.SOME if site.causal and site.mask.is_empty else Skipping.NONE


def skips_nothing(site: Site) -> Skipping:
    return Skipping.NONE


def _skips_unknown(site: Site) -> Skipping:
    return Skipping.NONE if site.whole_mask.is_empty else Skipping.UNKNOWN


@dataclass(frozen=True)
class Kernel:
    name: str
    help: str
    # Raises Declined, and edits nothing. The flag says that the user asked for this kernel by name,
    # which overrides reasons of speed.
    check: Callable[[Site, bool], None]
    # Decides nothing. None leaves the site's own call in place.
    emit: Callable[[Site, Emitter], Attended | None]
    reads_mask_values: bool = False  # a plan finds a full mask at run time
    rewrites: Callable[[Site], Sequence[str]] = lambda site: ()  # what the kernel itself rewrites, for the report
    skips: Callable[[Site], Skipping] = _skips_unknown  # for the report too


@dataclass(frozen=True)
class Target:
    name: str
    kernels: tuple[Kernel, ...]  # best first
    default_compiler: Callable[[], str] = lambda: "inductor"
    after_decompositions: tuple[Callable[[Graph], None], ...] = ()  # run inside Inductor, on its post-grad graphs
