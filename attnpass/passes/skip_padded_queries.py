"""Skip the query rows of padding in self-attention, and leave zeros there. It changes values, so it is opt-in.

Padding is whatever the mask hides from every query. Real tokens keep their values, unless the model lets them
read padded positions by some other route.
"""

import math
from dataclasses import replace

from torch.fx import Node

from attnpass.graph.nodes import reads_only_metadata, torch_name
from attnpass.masks import algebra
from attnpass.masks.lift import Origin
from attnpass.masks.terms import axes_in, leaves_in
from attnpass.masks.thresholds import UNBEATABLE
from attnpass.passes.tokens.packing import same_tokens
from attnpass.site import Operand, Site

EXACT = False
_PROJECTIONS = {"linear": 0, "addmm": 1, "conv1d": 0, "conv2d": 0}  # with the position of the tokens


def rewrite(site: Site) -> Site | None:
    query, key, mask = site.axes.query, site.axes.key, site.problem.mask
    padding = [
        x for x in algebra.conjuncts(mask.keep) if key in axes_in(x) and query not in axes_in(x) and leaves_in(x)
    ]
    if not padding or query.size != key.size or mask.fill > UNBEATABLE or site.problem.unexpressed:
        return None
    # Cross-attention can have equal lengths too.
    if _projected_from(site.problem.query, site) != _projected_from(site.problem.key, site):
        return None
    real_queries = [algebra.substitute(test, {key: query}) for test in padding]
    keep = algebra.all_of([mask.keep, *real_queries])
    site = replace(site, eager=replace(site.eager, empty_rows="zero"))
    return site.changed(mask=replace(mask, keep=keep, fill=-math.inf))


def _projected_from(operand: Operand, site: Site) -> set[Node]:
    """The inputs of the nearest linear layers behind an operand. Empty if it comes into the graph ready-made."""
    origins = (site.place.lifter.origins[leaf] for leaf in leaves_in(operand.term))
    pending = [origin.node for origin in origins if isinstance(origin, Origin)]
    seen, tokens = set(pending), set()
    while pending:
        node = pending.pop()
        if torch_name(node) in _PROJECTIONS:
            tokens.add(same_tokens(node.all_input_nodes[_PROJECTIONS[torch_name(node)]]))
        else:
            earlier = [x for x in node.all_input_nodes if x not in seen and not reads_only_metadata(x)]
            seen.update(earlier)
            pending += earlier
    return tokens
