"""Finds the attention in a graph, with one finder per spelling. Finders edit nothing."""

from collections.abc import Callable

from torch.fx import Node

from attnpass.find import flex, laser, manual, sdpa
from attnpass.masks.lift import Lifter
from attnpass.site import Site

# A finder returns None for a node that is not its attention, and raises Declined for one that it cannot express.
FINDERS: dict[str, Callable[[Node, Lifter], Site | None]] = {
    "sdpa": sdpa.find,
    "manual": manual.find,
    "flex": flex.find,
    "laser": laser.find,
}
