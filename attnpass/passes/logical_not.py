"""Spell `~` on a boolean mask as `logical_not`, which more code generators know.

On integers `~` is a different function, and stays.
"""

from dataclasses import replace

import torch

from attnpass.graph.nodes import example, torch_name
from attnpass.site import Site


def rewrite(site: Site) -> Site | None:
    inversions = [
        node
        for node in site.producers
        if torch_name(node) in ("invert", "bitwise_not") and len(node.args) == 1 and not node.kwargs
        if example(node).dtype == torch.bool
    ]
    if not inversions:
        return None
    return replace(site, retargeted={**site.retargeted, **dict.fromkeys(inversions, torch.logical_not)})
