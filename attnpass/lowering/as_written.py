"""Leaves the model's own call in place. It goes by the name of the kernel that the call reaches."""

from attnpass.errors import Declined
from attnpass.graph.flex import FlexCall, body_of
from attnpass.graph.nodes import name_of, torch_name
from attnpass.lowering.kernel import Choice, Kernel, Select
from attnpass.plans.skipping import Skipping
from attnpass.site import Site

_ACROSS_VALUES = {"dot", "vdot", "inner", "matmul", "mm", "mv", "einsum", "sum", "mean", "prod", "norm", "amax", "amin"}
_ACROSS_VALUES |= {"any", "all", "argmax", "argmin", "logsumexp", "softmax", "cumsum", "sort", "topk", "searchsorted"}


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


def _select_flex(site: Site, requested: bool) -> Choice:
    choice = flex_call(site)
    if not site.differentiable and (op := _first_op_on_many_values(site)):
        raise Declined(f"A mod calls `{op}` on more than one value, and Inductor takes only elementwise mods.")
    return choice


def _first_op_on_many_values(site: Site) -> str:
    call = FlexCall.of(site.place.anchor)
    nodes = (node for mod in (call.score_mod, call.mask_mod) for node in body_of(mod).graph.nodes)
    return next((name_of(node) for node in nodes if torch_name(node) in _ACROSS_VALUES), "")


FLEX = Kernel("flex", "Inductor's FlexAttention kernel, for flex_attention calls.", _select_flex)
