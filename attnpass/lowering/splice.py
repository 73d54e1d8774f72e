"""Puts a kernel's results in the place of a site's."""

import math

import torch
from torch.fx import Node

from attnpass.graph.builder import Builder
from attnpass.lowering.backward import copy_exposed_inputs
from attnpass.lowering.kernel import Kernel
from attnpass.masks.emit import Emitter
from attnpass.site import Site


def splice(site: Site, kernel: Kernel, builder: Builder) -> bool:
    """Returns whether the graph changed. If anything raises, it has not."""
    replacements: dict[Node, Node] = {}
    with builder.editing(site.anchor, site.result, site.differentiable):
        with builder.without_autocast():
            attended = kernel.emit(site, Emitter(site.lifter, builder))
        if attended is None:
            return False
        if site.differentiable:
            copy_exposed_inputs(builder, site.kept)
        out, original = attended.out, site.output.node
        if site.output.split:
            out = builder.permute(builder.reshape(out, site.output.split), site.output.order)
        out = builder.laid_out_like(out, original)
        # Kernels keep their output for backward, so a later write must go to a copy.
        if site.differentiable and builder.index.writers(original):
            out = builder.call("clone", out)
        elif site.differentiable and builder.index.is_reachable(original) and original not in site.kept:
            out = builder.snapshot(out, before=site.anchor)
        replacements[original] = out
        for statistic, value in ((site.log2_sum_exp, attended.log_sum_exp), (site.log2_max, attended.row_max)):
            if statistic is not None:
                # No cast: for float64 inputs eager's statistics are float64, though they are traced as float32.
                replacements[statistic] = builder.call(torch.div, value, math.log(2))
    for original, replacement in replacements.items():
        builder.replace(original, replacement)
    return True
