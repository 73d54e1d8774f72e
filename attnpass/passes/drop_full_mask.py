"""Drop a mask that is all ones, or a bias that is all zeros.

Where that cannot be proven but may hold, the site is marked, and its kernel's plan checks the values on each call.
"""

from attnpass.masks import algebra
from attnpass.masks.scores import Mask
from attnpass.masks.terms import TRUE, Const, leaves_in
from attnpass.site import Site


def rewrite(site: Site) -> Site | None:
    mask = site.problem.mask
    has_mask = not mask.is_empty or (site.place.original is not None and site.place.original.has_mask)
    if not has_mask or site.problem.unexpressed:
        return None
    zero_bias = mask.bias is None or (isinstance(mask.bias, Const) and mask.bias.value == 0)
    if mask.keep is TRUE and zero_bias:
        return site.simplified(mask=Mask())
    # A part that reads no data was not proven full, so it hides some key whatever the data are.
    parts = [*algebra.conjuncts(mask.keep), *([] if zero_bias else [mask.bias])]
    return site.with_problem(may_be_full=True) if all(map(leaves_in, parts)) else None
