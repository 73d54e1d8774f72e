"""Takes dead tokens out of a whole graph. `skip_unread_tokens` and `skip_padded_tokens` are its two doors."""

from collections.abc import Collection, Iterable, Sequence

import sympy
import torch
from torch.fx import Node

from attnpass.errors import Declined
from attnpass.graph.builder import Builder
from attnpass.graph.nodes import example, name_of
from attnpass.graph.source import Source
from attnpass.masks.reading import Fill
from attnpass.masks.terms import TRUE, leaves_in
from attnpass.passes.outcome import Outcome
from attnpass.passes.tokens import ops, rows
from attnpass.passes.tokens.demand import Demands
from attnpass.passes.tokens.packing import Packer, chosen_nodes
from attnpass.passes.tokens.rows import Rows
from attnpass.passes.tokens.streams import Streams
from attnpass.site import Site

# On an accelerator, packing costs a host sync, and more launches in each layer. This many multiplications for each
# site, in 16 bits, take an H100 over half a millisecond, which hides both.
MIN_PRODUCTS_TO_SYNC = 200_000_000_000
_FLOAT32_COST = 8
_NOTES = 3


def skip_tokens(sites: Sequence[Site], builder: Builder, zeroes_padding: bool) -> Outcome:
    index, first = builder.index, sites[0]
    if (
        not index.is_root
        or first.place.destination.is_edited
        or builder.graph.find_nodes(op="call_function", target=ops.list_rows)
    ):
        return Outcome()
    streams, lifter = Streams(sites, index), first.place.lifter
    padded = _padded_results(streams)
    zeroed = padded if zeroes_padding else {}
    demands = Demands(streams, lifter, zeroed)
    chosen = chosen_nodes(streams, demands)
    saved, notes = _products(chosen, streams, first), _notes(streams, demands)
    offered = _offer(streams, padded, chosen, first) if padded and not zeroes_padding else {}
    if not saved:
        return Outcome(notes=notes, packable=offered)
    try:
        if obstacle := _obstacle(first, saved // len(sites)):
            raise Declined(obstacle)
        anchors = [x.site.place.anchor for x in streams.attentions if any(map(demands.of.get, (*x.keys, x.output)))]
        anchors = anchors or [first.place.anchor]
        if first.place.destination.is_preview:
            return Outcome(anchors, notes, packable=offered)
        zeroed = {result: real for result, real in zeroed.items() if demands.of[result] is not None}
        return Outcome(anchors, notes, Packer(streams, chosen, lifter).run(zeroed, demands), offered)
    except Declined as reason:
        return Outcome(notes=[*notes, f"Dead tokens are not skipped. {reason}"])


def _padded_results(streams: Streams) -> dict[Node, Rows]:
    """The graph's results that hold padded tokens, with their real ones: those that self-attention lets a query see."""
    real: dict[Node, set[Rows]] = {}
    for attention in filter(streams.is_self_attention, streams.attentions):
        site = attention.site
        if (seen := rows.seen_keys(site)) is not TRUE:
            keys = Rows.where(seen, site.axes.batch, site.axes.key, site.place.lifter)
            real.setdefault(streams.stream(attention.output), set()).add(keys)
    results = [x for x in streams.index.nodes[-1].all_input_nodes if x in streams.tokenwise or x in streams.inside]
    return {
        x: rows.union(real[streams.stream(x)])
        for x in results
        if streams.stream(x) in real
        and isinstance(example(x), torch.Tensor)
        and example(x).is_floating_point()
        and not streams.index.is_input(x)
    }


def _offer(streams: Streams, padded: dict[Node, Rows], chosen: Collection[Node], site: Site) -> dict[Node, float]:
    """For each site with padding, the share of the linear work that only a returned tensor keeps from being packed."""
    possible = chosen_nodes(streams, Demands(streams, site.place.lifter, padded))
    more = _products((x for x in possible if x not in chosen), streams, site)
    if not more or _obstacle(site, more // max(len(streams.attentions), 1)):
        return {}
    share = more / _products(streams.tokenwise, streams, site)
    return {x.site.place.anchor: share for x in streams.attentions if rows.seen_keys(x.site) is not TRUE}


def _products(nodes: Iterable[Node], streams: Streams, site: Site) -> int:
    return site.hint(sum((links.products for links in map(streams.links, nodes) if links), sympy.S.Zero))


def _obstacle(site: Site, saved: int) -> str:
    if site.target != "cpu" and site.place.destination.captures_graphs:
        return "A captured device graph cannot have sizes that depend on data."
    saved *= _FLOAT32_COST if site.problem.dtype.itemsize > 2 else 1
    if site.target != "cpu" and saved < MIN_PRODUCTS_TO_SYNC:
        return "On an accelerator that costs a host sync, and the layers are too small to make up for it."
    return ""


def _notes(streams: Streams, demands: Demands) -> list[str]:
    """Why padding is computed, where a mask has any."""
    readings = [x.site.problem.reading for x in streams.attentions]
    fills = {x.mask.fill for x in readings if x.fill in (Fill.ADDED, Fill.WRITTEN) and leaves_in(x.keep)}
    notes = [f"Padded tokens are computed, because a score could make up for a fill of {x:g}." for x in sorted(fills)]
    unpacked = [x for x in streams.attentions if demands.of.get(x.output) is None]
    padded = {streams.stream(x.output) for x in unpacked if rows.seen_keys(x.site) is not TRUE}
    mixers = [x for x in demands.mixers if any(streams.stream(operand) in padded for operand in x.all_input_nodes)]
    products = [x for x in streams.tokenwise if (link := streams.links(x)) and link.products]
    mixers = [x for x in mixers if products and min(products) < x]  # or there is nothing to save
    mixers = [(streams.index.writers(x) or [x])[-1] for x in mixers]  # a new tensor is named after what fills it
    return notes + [
        f"Padded tokens are computed up to `{name_of(x) or x.name}` at {Source.of(x)}, which may mix tokens."
        for x in mixers[:_NOTES]
    ]
