"""The ways in which a kernel leaves a mask's hidden tiles out."""

import enum


class Skipping(enum.Enum):
    NONE = enum.auto()
    TILES = enum.auto()  # every hidden tile
    CELLS = enum.auto()  # the same, but any finite fill makes it compute a row that has no visible key
    SLICES = enum.auto()  # those before the first and after the last key that a block of queries sees in any head
    UNLISTED = enum.auto()  # the blocks that a BlockMask does not list
    SOME = enum.auto()  # hidden tiles, as far as a kernel that we cannot see into manages
    UNKNOWN = enum.auto()
