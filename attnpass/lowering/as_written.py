"""Leaves the model's own call in place. It goes by the name of the kernel that the call reaches."""

from attnpass.errors import Declined
from attnpass.lowering.kernel import Choice, Kernel, Select
from attnpass.plans.skipping import Skipping
from attnpass.site import Site


def is_call_of(site: Site, kind: str) -> bool:
    return site.place.original is not None and site.place.original.kind == kind


def skipping(site: Site) -> Skipping:
    """What torch's own kernel for the call leaves out."""
    if is_call_of(site, "flex"):
        return Skipping.UNLISTED
    original = site.place.original
    return Skipping.SOME if site.problem.causal and original is not None and not original.has_mask else Skipping.NONE


def kept(site: Site) -> Choice:
    return Choice(lambda emitter: None, skipping(site), keeps_call=True)


def flex_call(site: Site, requested: bool = False) -> Choice:
    if not is_call_of(site, "flex"):
        raise Declined("The site is not a flex_attention call.")
    return kept(site)


def or_else(kind: str, select: Select) -> Select:
    """Keeps a call of this kind, and gives any other site to `select`."""
    return lambda site, requested: kept(site) if is_call_of(site, kind) else select(site, requested)


def unless_improved(select: Select) -> Select:
    """For a kernel that calls SDPA. It replaces the model's own SDPA call only by a better one."""

    def better(site: Site, requested: bool) -> Choice:
        original = site.place.original
        if original is None or original.kind != "sdpa":
            return select(site, requested)
        try:
            choice = select(site, requested)
        except Declined:
            return kept(site)
        return choice if choice.rewrites or (original.outdated and not choice.only_sdpa) else kept(site)

    return better


FLEX = Kernel("flex", "Inductor's FlexAttention kernel, for flex_attention calls.", flex_call)
