"""Writes one graph's folder under `dump_dir`: its code at each step, report.json and report.html."""

import contextlib
import json
import os
import re
import shutil
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch.fx import GraphModule

from attnpass.errors import AttnpassWarning, ConfigError
from attnpass.report import stages
from attnpass.report.page import page
from attnpass.report.stages import Stage
from attnpass.report.summary import Report
from attnpass.report.table import printable


class Dump:
    """Made before the graph is rewritten. Each file is written as early as it can be, in case a later step crashes."""

    def __init__(self, root: Path, graph: GraphModule) -> None:
        with _writing_to(root):
            self.folder = _new_folder(root.absolute())  # the program may change its directory before the first run
        self._steps: list[tuple[Stage, str | None]] = []  # each with its file
        self._report = Report()
        self._before = stages.code_of(graph)
        self._add(Stage("before", "The graph as Dynamo traced it.", self._before))

    def rewritten(self, graph: GraphModule, report: Report, between: Iterable[Stage], preview: bool) -> None:
        try:
            for stage in between:
                self._add(stage)
        except ConfigError:
            raise
        except Exception as error:
            problem = f"The dump in {self.folder} lacks some steps ({type(error).__name__}: {error})."
            warnings.warn(problem, AttnpassWarning, stacklevel=1)
        about = "The graph that runs here, which a preview does not change." if preview else "The graph to compile."
        self._add(Stage("after", about, stages.code_of(graph), self._before), always=True)
        self._report = report
        self._write_report()

    def _write_report(self) -> None:
        self._write("report.json", json.dumps(self._report.to_dict(), indent=2, allow_nan=False) + "\n")
        self._write("report.html", page(self.folder.name, self._report, self._steps))

    def update(self) -> None:
        """After a run, which a full disk should not cost."""
        try:
            self._write_report()
        except ConfigError as error:
            warnings.warn(str(error), AttnpassWarning, stacklevel=1)

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _add(self, stage: Stage, always: bool = False) -> None:
        file = None
        if always or stage.code != stage.earlier:
            number = sum(name is not None for _, name in self._steps)
            file = f"{number}_{re.sub('[^A-Za-z0-9_-]', '_', stage.name)[:80]}.py"
            self._write(file, f"# attnpass, {printable(stage.name)}: {printable(stage.about)}\n\n{stage.code}")
        self._steps.append((stage, file))

    def _write(self, name: str, text: str) -> None:
        """A reader never sees half a file."""
        with _writing_to(self.folder):
            draft = self.folder / f".{name}"
            draft.write_text(text, encoding="utf-8", errors="backslashreplace")
            os.replace(draft, self.folder / name)


@contextlib.contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"Cannot write to the dump_dir {folder}: {error}") from error


def _new_folder(root: Path) -> Path:
    """Creating the folder is what claims its name, so graphs, ranks and reruns never share one."""
    root.mkdir(parents=True, exist_ok=True)
    in_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    suffix = f"_rank{torch.distributed.get_rank()}" if in_group else ""
    taken = (re.fullmatch(rf"graph_(\d+){suffix}", name) for name in os.listdir(root))
    number = max((int(match[1]) + 1 for match in taken if match), default=0)
    while True:
        folder = root / f"graph_{number:03}{suffix}"
        try:
            folder.mkdir()
        except FileExistsError:
            number += 1
        else:
            return folder
