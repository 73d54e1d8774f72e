"""Writes a graph as readable Python before and after rewriting."""

import itertools
import json
from pathlib import Path

from torch.fx import GraphModule

from attnpass.errors import ConfigError
from attnpass.report.sites import Report


class Dump:
    """One graph's folder under `root`. Without a root it does nothing."""

    def __init__(self, root: Path | None) -> None:
        self._numbers = itertools.count()
        try:
            self.folder = None if root is None else _new_folder(root)
        except OSError as error:
            raise ConfigError(f"Cannot write to the dump_dir {root}: {error}") from error

    def graph(self, stage: str, module: GraphModule) -> None:
        if self.folder is not None:
            code = module.print_readable(print_output=False)
            (self.folder / f"{next(self._numbers)}_{stage}.py").write_text(code, encoding="utf-8")

    def report(self, report: Report) -> None:
        if self.folder is not None:
            (self.folder / "report.json").write_text(json.dumps(report.to_dict(), indent=2), encoding="utf-8")


def _new_folder(root: Path) -> Path:
    """Creating the folder is what claims its number, so graphs, ranks and reruns never share one."""
    root.mkdir(parents=True, exist_ok=True)
    number = len(list(root.glob("graph_*")))
    while True:
        folder = root / f"graph_{number:03}"
        try:
            folder.mkdir()
        except FileExistsError:
            number += 1
        else:
            return folder
