"""Spell `~` on a boolean mask as `logical_not`, which more code generators know.

On integers `~` is a different function, and stays.
"""

from collections.abc import Sequence

import torch
from torch.fx import Node

from attnpass.graph.builder import Builder
from attnpass.graph.nodes import example, torch_name
from attnpass.passes.outcome import Outcome
from attnpass.site import Site


def rewrite_graph(sites: Sequence[Site], builder: Builder) -> Outcome:
    inversions = {site.place.anchor: list(filter(_inverts_booleans, site.place.producers)) for site in sites}
    for nodes in inversions.values():
        for node in nodes:
            node.op, node.target = "call_function", torch.logical_not
    return Outcome(rewritten={anchor for anchor, nodes in inversions.items() if nodes})


def _inverts_booleans(node: Node) -> bool:
    is_inversion = torch_name(node) in ("invert", "bitwise_not") and len(node.args) == 1 and not node.kwargs
    return is_inversion and example(node).dtype == torch.bool
