"""Run per-token ops only on real tokens, and return zeros for padded ones. It changes values, so it is opt-in.

Padding is whatever self-attention's mask hides from every query. Real tokens keep their values.
"""

from collections.abc import Sequence

from attnpass.graph.builder import Builder
from attnpass.passes.outcome import Outcome
from attnpass.passes.tokens import skip_tokens
from attnpass.site import Site

EXACT = False


def rewrite_graph(sites: Sequence[Site], builder: Builder) -> Outcome:
    return skip_tokens(sites, builder, zeroes_padding=True)
