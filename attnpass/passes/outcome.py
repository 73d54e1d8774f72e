"""What a pass over the whole graph tells the pipeline."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from torch.fx import Node


@dataclass(frozen=True)
class Outcome:
    rewritten: Collection[Node] = ()  # the anchors of the sites that it concerns; none if the graph is unchanged
    notes: Sequence[str] = ()  # sentences for the report
    # By anchor, a boolean [batch, query] node that says which of a site's rows anything reads.
    read_rows: Mapping[Node, Node] = field(default_factory=dict)
    # By anchor, the share of the linear work from which `skip_padded_tokens` would take that site's padding.
    packable: Mapping[Node, float] = field(default_factory=dict)
