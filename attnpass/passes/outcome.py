"""What a pass over the whole graph tells the pipeline."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from torch.fx import Node


@dataclass(frozen=True)
class Outcome:
    rewritten: Collection[Node] = ()  # the anchors of the sites that it concerns; none if the graph is unchanged
    notes: Sequence[str] = ()  # sentences for the report
