"""Puts a kernel's results in the place of a site's."""

import math

import torch
from torch.fx import Node

from attnpass.graph.builder import Builder
from attnpass.lowering.kernel import Kernel
from attnpass.masks.emit import Emitter
from attnpass.site import Site


def splice(site: Site, kernel: Kernel, builder: Builder) -> bool:
    """Returns whether the graph changed. If anything raises, it has not."""
    replacements: dict[Node, Node] = {}
    with builder.editing(site.anchor, site.result, site.differentiable):
        attended = kernel.emit(site, Emitter(site.lifter, builder))
        if attended is None:
            return False
        out = attended.out
        if site.output.split:
            out = builder.permute(builder.reshape(out, site.output.split), site.output.order)
        replacements[site.output.node] = builder.laid_out_like(out, site.output.node)
        for original, statistic in ((site.log2_sum_exp, attended.log_sum_exp), (site.log2_max, attended.row_max)):
            if original is not None:
                # No cast: for float64 inputs eager's statistics are float64, though they are traced as float32.
                replacements[original] = builder.call(torch.div, statistic, math.log(2))
    for original, replacement in replacements.items():
        builder.replace(original, replacement)
    return True
