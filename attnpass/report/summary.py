"""The report on a whole call."""

from dataclasses import dataclass, field
from typing import Any

from attnpass.report.records import SiteReport
from attnpass.report.table import table


@dataclass
class Report:
    sites: list[SiteReport] = field(default_factory=list)
    graphs: int = 0
    notes: list[str] = field(default_factory=list)  # on a graph as a whole

    def to_dict(self) -> dict[str, Any]:
        return {"graphs": self.graphs, "sites": [site.to_dict() for site in self.sites], "notes": [*self.notes]}

    def table(self, width: int | None = None) -> str:
        """The report as text, by default as wide as the terminal."""
        return table(self.sites, self.graphs, self.notes, width)

    def __str__(self) -> str:
        return self.table()
