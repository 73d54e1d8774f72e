"""Turn a mask that is exactly `key <= query` into the causal flag.

The flag aligns at the top left. With a cache the mask aligns at the bottom right, and stays a mask.
"""

from attnpass.masks import forms
from attnpass.masks.scores import Mask
from attnpass.masks.terms import TRUE
from attnpass.masks.thresholds import UNBEATABLE
from attnpass.site import Site


def rewrite(site: Site) -> Site | None:
    mask = site.problem.mask
    if site.problem.scale <= 0:
        return None  # SDPA's CPU kernel scales the -inf of its causal flag too, which gives NaN
    # Every row sees key 0, so no row is empty and only the weight of the fill matters.
    if mask.keep is TRUE or mask.keep != forms.causal(site.axes) or mask.bias is not None or mask.fill > UNBEATABLE:
        return None
    return site.simplified(mask=Mask(adds_score=mask.adds_score), causal=True)
