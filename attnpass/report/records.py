"""What is recorded of one attention site."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from attnpass.graph.source import Source
from attnpass.report.pictures import Picture


@dataclass(frozen=True)
class Tiles:
    """The tiles of a site's scores, over all batch entries, heads and measured calls."""

    size: tuple[int, int]  # queries and keys in one tile
    hidden: int
    partial: int
    full: int
    skipped: int | None  # None if nothing is known of the kernel's habits
    at_most: bool = False  # the kernel decides for itself which of the hidden tiles it skips
    estimated: bool = False  # the mask was too costly to evaluate in full, and was sampled
    calls: int = 1

    @property
    def total(self) -> int:
        return self.hidden + self.partial + self.full

    def __add__(self, other: "Tiles") -> "Tiles":
        return replace(
            self,
            hidden=self.hidden + other.hidden,
            partial=self.partial + other.partial,
            full=self.full + other.full,
            skipped=None if self.skipped is None or other.skipped is None else self.skipped + other.skipped,
            estimated=self.estimated or other.estimated,
            calls=self.calls + other.calls,
        )


@dataclass
class SiteReport:
    source: Source
    spelling: str
    mask: str
    rewrites: list[str] = field(default_factory=list)
    kernel: str | None = None
    declined: list[str] = field(default_factory=list)
    proven: list[str] = field(default_factory=list)  # at compile time
    checked: list[str] = field(default_factory=list)  # on each call
    warnings: list[str] = field(default_factory=list)
    tiles: Tiles | None = None
    unmeasured: str = ""  # why a run gave no tiles
    packable: float = 0.0  # the share of the graph's linear work from which `skip_padded_tokens` would take padding
    padding: float | None = None  # the share of the tokens, measured if that is so
    pictures: list[Picture] = field(default_factory=list, repr=False)

    @property
    def skipped(self) -> float | None:
        """The share of tiles that the kernel skips on the measured inputs."""
        return None if self.tiles is None or self.tiles.skipped is None else self.tiles.skipped / self.tiles.total

    @property
    def advice(self) -> str:
        if not self.packable or self.padding == 0:
            return ""
        saving = (
            f"the padded tokens in {self.packable:.0%}"
            if self.padding is None
            else f"{self.packable * self.padding:.0%}"
        )
        return (
            'Padded tokens are computed because the graph returns them. With passes=["default", "skip_padded_tokens"] '
            f"they become zeros, which saves {saving} of the linear layers' work."
        )

    def to_dict(self) -> dict[str, Any]:
        tiles = self.tiles and {**asdict(self.tiles), "size": [*self.tiles.size], "total": self.tiles.total}
        return {
            "source": str(self.source),
            "via": self.source.via,
            "spelling": self.spelling,
            "mask": self.mask,
            "rewrites": [*self.rewrites],
            "kernel": self.kernel,
            "declined": [*self.declined],
            "proven": [*self.proven],
            "checked": [*self.checked],
            "warnings": [*self.warnings],
            "advice": self.advice,
            "skipped": self.skipped,
            "tiles": tiles,
            "unmeasured": self.unmeasured,
        }
