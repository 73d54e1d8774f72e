"""The report: one record per attention site."""

import re
import textwrap
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from tabulate import tabulate

from attnpass.graph.nodes import Source

_NOTHING_FOUND = """\
No attention was found. Likely causes:
- The attention runs outside the compiled graphs, behind a graph break (see TORCH_LOGS=graph_breaks).
- It is a call into another library's kernel; select the model's "sdpa", "eager" or "native" implementation.
- It has no softmax, as in linear attention."""


@dataclass
class SiteReport:
    source: Source
    spelling: str
    mask: str
    rewrites: list[str] = field(default_factory=list)
    kernel: str | None = None
    declined: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "source": str(self.source), "rewrites": [*self.rewrites], "declined": [*self.declined]}


@dataclass
class Report:
    sites: list[SiteReport] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return {"sites": [site.to_dict() for site in self.sites]}

    def __str__(self) -> str:
        if not self.sites:
            return _NOTHING_FOUND
        groups: dict[str, list[SiteReport]] = {}
        for site in self.sites:
            layer = _any_layer(site.source.module), site.source.file, site.source.line
            groups.setdefault(repr({**site.to_dict(), "source": layer}), []).append(site)
        rows, notes = [], []
        for number, sites in enumerate(groups.values(), start=1):
            site, source = sites[0], sites[0].source
            module = source.module if len(sites) == 1 else _any_layer(source.module)
            place = "\n".join(filter(None, [module, f"{PurePath(source.file).name}:{source.line}"]))
            mask = textwrap.fill(site.mask, 24)
            rows.append(
                [number, len(sites), place, site.spelling, mask, "\n".join(site.rewrites), site.kernel or "none"]
            )
            notes += [textwrap.fill(f"{number}. {reason}", 100, subsequent_indent="   ") for reason in site.declined]
        headers = ["#", "sites", "source", "spelling", "mask", "rewrites", "kernel"]
        table = tabulate(rows, headers, disable_numparse=True)
        return "\n".join([table, "", "Declined:", *notes]) if notes else table


def _any_layer(module: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", module)
