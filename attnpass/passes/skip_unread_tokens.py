"""Run the linear layers, norms and other per-token ops only on the tokens that some result depends on.

A token is dead if the masks hide it from every live query and nothing reads its row, as in a classifier.
"""

from collections.abc import Sequence

from attnpass.graph.builder import Builder
from attnpass.passes.outcome import Outcome
from attnpass.passes.tokens import skip_tokens
from attnpass.site import Site


def rewrite_graph(sites: Sequence[Site], builder: Builder) -> Outcome:
    return skip_tokens(sites, builder, zeroes_padding=False)
