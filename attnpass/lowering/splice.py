"""Puts a kernel's results in the place of a site's."""

import math

import torch

from attnpass.graph.builder import Builder
from attnpass.lowering.backward import copy_exposed_inputs
from attnpass.lowering.kernel import Choice
from attnpass.masks.emit import Emitter
from attnpass.site import Site


def splice(site: Site, choice: Choice, builder: Builder) -> bool:
    """Returns whether the site's own nodes were replaced. If anything raises, the graph is as it was."""
    place, output = site.place, site.place.output
    with builder.editing(place.anchor, site.result, site.differentiable):
        with builder.without_autocast(unless=choice.keeps_call):
            attended = choice.emit(Emitter(place.lifter, builder))
        if attended is None:
            return False
        if site.differentiable:
            copy_exposed_inputs(builder, site.eager.kept)
        out = attended.out
        if output.split:
            out = builder.permute(builder.reshape(out, output.split), output.order)
        out = builder.laid_out_like(out, output.node)
        # Kernels keep their output for backward, so a later write must go to a copy.
        if site.differentiable and builder.index.writers(output.node):
            out = builder.call("clone", out)
        elif site.differentiable and builder.index.is_reachable(output.node) and output.node not in site.eager.kept:
            out = builder.snapshot(out, before=place.anchor)
        replacements = {output.node: out}
        for original, statistic in ((place.log2_sum_exp, attended.log_sum_exp), (place.log2_max, attended.row_max)):
            if original is not None and statistic is not None:
                # No cast: for float64 inputs eager's statistics are float64, though they are traced as float32.
                replacements[original] = builder.call(torch.div, statistic, math.log(2))
    for original, replacement in replacements.items():
        builder.replace(original, replacement)
    return True
