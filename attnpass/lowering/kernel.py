"""What a kernel and a target are."""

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


@dataclass(frozen=True)
class Target:
    name: str
    kernels: tuple[Kernel, ...]  # best first
    default_compiler: Callable[[], str] = lambda: "inductor"
    after_decompositions: tuple[Callable[[Graph], None], ...] = ()  # run inside Inductor, on its post-grad graphs
