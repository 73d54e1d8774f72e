"""report.html: one file that needs no network and runs no script."""

import base64
import functools
from collections.abc import Sequence
from importlib import resources
from typing import Any

import torch

from attnpass.report.groups import Group, causes_of_no_attention, grouped
from attnpass.report.pictures import COLOURS, Picture
from attnpass.report.stages import Stage
from attnpass.report.summary import Report

_MOST_DIFF_LINES, _MOST_PICTURES = 3000, 8
_LINE_KINDS = {"+": "added", "-": "removed", "@": "hunk", " ": "same"}


def page(title: str, report: Report, steps: Sequence[tuple[Stage, str | None]]) -> str:
    """Each step comes with the name of its file, if it has one."""
    groups = grouped(report.sites)
    text: str = _template().render(
        title=title,
        torch_version=torch.__version__,
        report=report,
        groups=[(group, _pictures(group)) for group in groups],
        causes=causes_of_no_attention(report.graphs),
        steps=steps,
        line_kinds=_LINE_KINDS,
        most_lines=_MOST_DIFF_LINES,
        colours={ink.name.lower(): colour for ink, colour in COLOURS.items()},
    )
    return text


@functools.cache
def _template() -> Any:
    import jinja2  # only dumps pay for the import

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    return environment.from_string((resources.files(__package__) / "page.html").read_text(encoding="utf-8"))


def _pictures(group: Group) -> list[Picture]:
    """The first site's, and those of the other layers that look different."""
    pictures = list(group.first.pictures)
    for site in group.sites[1:]:
        new = [x for x in site.pictures if x.png not in {known.png for known in pictures}]
        pictures += [Picture(f"{site.source.module}, {x.caption}".lstrip(", "), x.png) for x in new]
    return pictures[:_MOST_PICTURES]
