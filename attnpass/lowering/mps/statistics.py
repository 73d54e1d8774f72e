"""Drops a log-sum-exp that nobody reads. transformers asks for one on every device but the CPU."""

from dataclasses import replace

from attnpass.graph.nodes import is_read
from attnpass.lowering.kernel import Choice, Kernel
from attnpass.site import Site


def ignoring_unread_statistics(kernel: Kernel) -> Kernel:
    def select(site: Site, requested: bool) -> Choice:
        place = site.place
        log_sum_exp, row_max = (
            x if x is not None and is_read(x) else None for x in (place.log2_sum_exp, place.log2_max)
        )
        site = site.with_place(log2_sum_exp=log_sum_exp, log2_max=row_max)
        choice = kernel.select(site.with_problem(wants_statistics=bool(log_sum_exp or row_max)), requested)
        dropped = ("drop_unused_lse",) * (log_sum_exp is not place.log2_sum_exp)
        return replace(choice, rewrites=dropped + choice.rewrites)

    return replace(kernel, select=select)
