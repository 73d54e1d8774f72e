"""Turn a mask that is exactly `key <= query` into the causal flag.

The flag aligns at the top left. With a cache the mask aligns at the bottom right, and stays a mask.
"""

from dataclasses import replace

from attnpass.masks.scores import Mask
from attnpass.masks.terms import TRUE
from attnpass.site import Site

# Every row sees key 0, and beside it a fill this low has no weight for any finite score.
_AS_LOW_AS_FLOAT32_GOES = -3e38


def rewrite(site: Site) -> Site | None:
    mask = site.mask
    if (
        mask.keep is TRUE
        or mask.keep != site.axes.causal
        or mask.bias is not None
        or mask.fill > _AS_LOW_AS_FLOAT32_GOES
    ):
        return None
    return replace(site, mask=Mask(adds_score=mask.adds_score), causal=True, given_mask=False)
