"""Inductor's own FlexAttention kernel, for calls that are already written for it."""

from attnpass.errors import Declined
from attnpass.lowering.kernel import Kernel, skips_as_written
from attnpass.site import Site


def check(site: Site, requested: bool) -> None:
    if site.spelling != "flex":
        raise Declined("The site is not a flex_attention call.")


FLEX = Kernel(
    "flex",
    "Inductor's FlexAttention kernel, for flex_attention calls.",
    check,
    lambda site, emitter: None,
    skips=skips_as_written,
)
