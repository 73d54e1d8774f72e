"""Repeated layers as one entry, and what the table and the page both say about it."""

import itertools
import math
import re
from dataclasses import dataclass

from attnpass.report.records import SiteReport, Tiles

_LAYER_NUMBER = re.compile(r"(?<![^._])(?:0|[1-9][0-9]*)(?![^.])")
# The spelling already says so, and no change to the mask or the settings would help.
_OBVIOUS = "The site is not a flex_attention call."
_NO_GRAPH = (
    "torch.compile made no graph of this call: it ran no tensor op, or compiling is switched off "
    "(torch.compiler.disable, set_stance, TORCHDYNAMO_DISABLE).",
)
_CAUSES = (
    "The attention runs outside the compiled graphs, behind a graph break (see TORCH_LOGS=graph_breaks).",
    'It is a call into another library\'s kernel; select the model\'s "sdpa", "eager" or "native" implementation.',
    "It has no softmax, as in linear attention, or its softmax is written out with exp and sum.",
)


def causes_of_no_attention(graphs: int) -> tuple[str, ...]:
    return _CAUSES if graphs else _NO_GRAPH + _CAUSES


@dataclass(frozen=True)
class Group:
    number: int
    sites: list[SiteReport]

    @property
    def first(self) -> SiteReport:
        return self.sites[0]

    @property
    def module(self) -> str:
        """Such as `layers.{0-3,5}.attn`."""
        paths = [site.source.module for site in self.sites]
        found = {tuple(_LAYER_NUMBER.findall(path)) for path in paths}
        numbers = [set(column) for column in zip(*found, strict=True)]
        spans = map(_span, numbers)
        # Stages of unequal depth: the ranges would also name layers that do not exist.
        some = "some of " if math.prod(map(len, numbers)) > len(found) else ""
        return some + _LAYER_NUMBER.sub(lambda _: next(spans), paths[0])

    @property
    def tiles(self) -> Tiles | None:
        first, *others = [site.tiles for site in self.sites]
        return first and sum(filter(None, others), first)

    @property
    def skipped(self) -> str:
        tiles = self.tiles
        if tiles is None or tiles.skipped is None:
            return "-" if tiles is None else "?"
        shares = sorted(site.skipped or 0 for site in self.sites)
        low, high = _percent(shares[0]), _percent(shares[-1])
        sign = "<=" if tiles.at_most and tiles.skipped else "~" if tiles.estimated else ""
        return f"{sign}{low}%" if low == high else f"{sign}{low}-{high}%"

    @property
    def notes(self) -> list[tuple[str, str]]:
        """(label, text) for all that is not a column of the table."""
        site = self.first
        declined = [reason for reason in site.declined if not reason.endswith(_OBVIOUS)]
        notes = [
            *(("warning", warning) for warning in site.warnings),
            ("rewrites", ", ".join(site.rewrites)),
            ("proven", ", ".join(site.proven)),
            ("checked", "; ".join(site.checked)),
            ("tiles", self._tile_counts() or (site.unmeasured and f"Not measured. {site.unmeasured}")),
            ("advice", site.advice),
            *(("declined", reason) for reason in declined),
        ]
        return [(label, text) for label, text in notes if text]

    def _tile_counts(self) -> str:
        if (tiles := self.tiles) is None:
            return ""
        calls = f", in {tiles.calls} calls" if tiles.calls > len(self.sites) else ""
        counts = f"{tiles.hidden:,} hidden, {tiles.partial:,} partial, {tiles.full:,} full"
        return f"{counts} ({tiles.size[0]}x{tiles.size[1]}{calls})"


def grouped(sites: list[SiteReport]) -> list[Group]:
    groups: dict[str, list[SiteReport]] = {}
    for site in sites:
        place = _LAYER_NUMBER.split(site.source.module), site.source.file, site.source.line
        habits = site.tiles and (site.tiles.size, site.tiles.at_most, site.tiles.skipped is None)
        groups.setdefault(repr({**site.to_dict(), "source": place, "tiles": habits, "skipped": None}), []).append(site)
    return [Group(number, members) for number, members in enumerate(groups.values(), start=1)]


def _span(texts: set[str]) -> str:
    if len(texts) == 1:
        return texts.pop()
    numbers = sorted(set(map(int, texts)))
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    if len(runs) > 3 and len({b - a for a, b in itertools.pairwise(numbers)}) == 1:
        return f"{{{numbers[0]},{numbers[1]},..,{numbers[-1]}}}"
    return "{" + ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs) + "}"


def _percent(share: float) -> str:
    """Rounding must not turn nearly all into all, or a few into none."""
    if share in (0, 1) or 0.01 <= share <= 0.99:
        return f"{100 * share:.0f}"
    return f"{min(max(100 * share, 0.1), 99.9):.1f}"
