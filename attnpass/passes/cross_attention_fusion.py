"""On the NPU, send attention whose Q and KV lengths may differ to fusion attention, never to laser attention.

Two symbolic lengths may differ even if they are equal in the call being compiled.
"""

from attnpass.masks import algebra
from attnpass.site import Site


def rewrite(site: Site) -> Site | None:
    original = site.place.original
    queries = site.axes.query.size - (0 if original is None else original.padded_queries)
    if site.target != "npu" or algebra.expanded(queries - site.axes.key.size) == 0:
        return None
    # No kernel would send such a site to laser attention, so only a call that is already there has to go.
    return site.with_place(original=None) if original is not None and original.kind == "laser" else site
