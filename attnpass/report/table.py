"""The report as text that fits a terminal."""

import re
import shutil
import unicodedata
from pathlib import PurePath

from tabulate import tabulate

from attnpass.report.groups import Group, causes_of_no_attention, grouped
from attnpass.report.records import SiteReport

_HEADERS = ("#", "sites", "source", "spelling", "mask", "kernel", "skipped")
_SOURCE, _MASK = 2, 4  # the columns that wrap
_GAP = 2  # tabulate puts this between columns, and makes each this much wider than its header
_LEAST_FOR_WRAPPING, _NARROWEST = 30, 24
_LABEL_WIDTH = len("declined: ")


def table(sites: list[SiteReport], graphs: int, notes: list[str], width: int | None) -> str:
    width = max(width or shutil.get_terminal_size().columns, _NARROWEST)
    notes = [_hanging("Note: ", note, width) for note in notes]
    if not sites:
        causes = [_hanging("- ", cause, width) for cause in causes_of_no_attention(graphs)]
        return "\n".join([_hanging("", "No attention was found. Likely causes:", width), *causes, *notes])
    groups = grouped(sites)
    columns = _columns(groups, width)
    details = filter(None, (_details(group, width, alone=columns is None) for group in groups))
    return "\n\n".join([*filter(None, [columns]), *details, *notes])


def printable(text: str) -> str:
    """A name may hold a line break or a terminal's control codes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _cells(group: Group) -> list[list[str]]:
    """The lines of each column."""
    site = group.first
    place = [*filter(None, [group.module]), f"{PurePath(site.source.file).name}:{site.source.line}"]
    others = site.spelling, site.mask, site.kernel or "none", group.skipped
    cells = [[str(group.number)], [str(len(group.sites))], place, *([text] for text in others)]
    return [list(map(printable, lines)) for lines in cells]


def _columns(groups: list[Group], width: int) -> str | None:
    """None if the terminal is too narrow for columns."""
    rows = list(map(_cells, groups))
    wanted = [
        max(len(header) + _GAP, *(_width(line) for row in rows for line in row[column]))
        for column, header in enumerate(_HEADERS)
    ]
    # Columns that matter less make way, and are told under the table.
    for dropped in ((), ("spelling",), ("spelling", "sites")):
        shown = [column for column, header in enumerate(_HEADERS) if header not in dropped]
        room = width - sum(wanted[x] + _GAP for x in shown if x not in (_SOURCE, _MASK)) - _GAP
        if room >= min(wanted[_SOURCE] + wanted[_MASK], 60 if not dropped else _LEAST_FOR_WRAPPING):
            break
    else:
        return None
    source = min(wanted[_SOURCE], max(room - wanted[_MASK], room * 3 // 5))
    limits = [*wanted[:_SOURCE], source, wanted[_SOURCE + 1], room - source, *wanted[_MASK + 1 :]]
    cells = [["\n".join(x for line in row[n] for x in _wrapped(line, limits[n])) for n in shown] for row in rows]
    return tabulate(cells, [_HEADERS[column] for column in shown], disable_numparse=True)


def _details(group: Group, width: int, alone: bool) -> str:
    """With `alone` there is no table above, so its columns are told here too."""
    site = group.first
    count = f"{len(group.sites)} {site.spelling} site{'s' * (len(group.sites) > 1)}"
    via = f", via {PurePath(site.source.via).name}" if site.source.via else ""
    notes = group.notes
    if alone:
        place = " ".join(_cells(group)[_SOURCE])
        notes = [
            ("source", place),
            ("mask", site.mask),
            ("kernel", site.kernel or "none"),
            ("skipped", group.skipped),
            *notes,
        ]
    number = f"{group.number}. "
    lines = [_hanging(" " * len(number) + f"{label}:".ljust(_LABEL_WIDTH), text, width) for label, text in notes]
    return "\n".join([_hanging(number, count + via, width), *lines])


def _hanging(start: str, text: str, width: int) -> str:
    return start + f"\n{' ' * len(start)}".join(_wrapped(printable(text), width - len(start)))


def _wrapped(text: str, width: int) -> list[str]:
    """Like textwrap, but it counts wide characters twice, and breaks a long path at its dots or underscores."""
    pieces = [text]
    for boundary in (r"(?<= )", r"(?<=[^.,]\.)", r"(?<=[_,])", r"(?<=.)"):
        pieces = [
            x for piece in pieces for x in (re.split(boundary, piece) if _width(piece.rstrip()) > width else [piece])
        ]
    lines = [""]
    for piece in pieces:
        if lines[-1] and _width((lines[-1] + piece).rstrip()) > width:
            lines.append("")
        lines[-1] += piece
    return [line.rstrip() for line in lines]


def _width(text: str) -> int:
    return len(text) + sum(unicodedata.east_asian_width(char) in "WF" for char in text)
