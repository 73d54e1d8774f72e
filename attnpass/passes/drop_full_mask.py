"""Drop a mask that is all ones, or a bias that is all zeros.

Where that cannot be proven but may hold, the site is marked, and its kernel's plan checks the values on each call.
"""

from dataclasses import replace

from attnpass.masks import algebra
from attnpass.masks.scores import Mask
from attnpass.masks.terms import TRUE, Const, leaves_in
from attnpass.site import Site


def rewrite(site: Site) -> Site | None:
    mask = site.mask
    if not site.given_mask or site.unexpressed:
        return None
    zero_bias = mask.bias is None or (isinstance(mask.bias, Const) and mask.bias.value == 0)
    if mask.keep is TRUE and zero_bias:
        return replace(site, mask=Mask(), given_mask=False)
    # A part that reads no data was not proven full, so it hides some key whatever the data are.
    parts = [*algebra.conjuncts(mask.keep), *([] if zero_bias else [mask.bias])]
    return replace(site, drops_mask_if_full=True) if all(map(leaves_in, parts)) else None
