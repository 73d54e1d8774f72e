"""What a kernel, its choice for a site, and a target are."""

from collections.abc import Callable
from dataclasses import dataclass

from torch.fx import Graph, Node

from attnpass.errors import Declined
from attnpass.masks.emit import Emitter
from attnpass.plans.skipping import Skipping
from attnpass.site import Site


@dataclass(frozen=True)
class Attended:
    """A kernel's results: [batch, head, query, feature], and per row in natural units where the site wants them."""

    out: Node
    log_sum_exp: Node | None = None
    row_max: Node | None = None


@dataclass(frozen=True)
class Choice:
    """How a kernel takes one site. The report, a preview and the edit all come from it."""

    emit: Callable[[Emitter], Attended | None]  # adds the nodes, and never declines; None if the call stays
    skips: Skipping
    rewrites: tuple[str, ...] = ()  # the kernel's own, for the report
    reads_mask_values: bool = False  # a plan looks at the mask's values on each call
    keeps_call: bool = False  # the model's own call runs, so no pass over the site has any effect
    only_sdpa: bool = False  # it is one SDPA call that gains nothing from a simpler form of the problem


# Raises Declined, and edits nothing. The flag says that the user named this kernel, which overrides reasons of speed.
Select = Callable[[Site, bool], Choice]


@dataclass(frozen=True)
class Kernel:
    name: str
    help: str
    select: Select


@dataclass(frozen=True)
class Target:
    name: str
    kernels: tuple[Kernel, ...]  # best first
    default_compiler: Callable[[], str] = lambda: "inductor"
    after_decompositions: tuple[Callable[[Graph], None], ...] = ()  # run inside Inductor, on its post-grad graphs


def require_expressed(site: Site) -> None:
    if site.problem.unexpressed:
        raise Declined(site.problem.unexpressed)


def require_device(site: Site, is_there: bool, kernel: str) -> None:
    if not is_there and not site.place.destination.is_preview:
        raise Declined(f"The tensors are on {site.result.device.type}, where only `explain` can preview {kernel}.")
