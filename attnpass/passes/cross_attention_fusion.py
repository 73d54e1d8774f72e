"""On the NPU, send attention whose Q and KV lengths may differ to fusion attention, never to laser attention.

Two symbolic lengths may differ even if they are equal in the call being compiled.
"""

from dataclasses import replace

from attnpass.masks import algebra
from attnpass.site import Site


def rewrite(site: Site) -> Site | None:
    if site.target != "npu" or algebra.expanded(site.axes.query.size - site.padded_queries - site.axes.key.size) == 0:
        return None
    return replace(site, cross_attention=True)
