"""The command `attnpass`."""

import argparse
import sys
import textwrap
from collections.abc import Sequence

from tabulate import tabulate

from attnpass import lowering, selfcheck
from attnpass.errors import ConfigError
from attnpass.lowering.cpu import build
from attnpass.passes import PASSES
from attnpass.selfcheck import machine, workers


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 64, break_on_hyphens=False)


def listing() -> str:
    passes = [[name, "default" if x.exact else "if listed", _wrapped(x.help)] for name, x in PASSES.items()]
    groups = {name: target.kernels for name, target in lowering.TARGETS.items()} | {"any": lowering.ADDED.values()}
    kernels = [
        [target if not position else "", kernel.name, _wrapped(kernel.help)]
        for target, members in groups.items()
        for position, kernel in enumerate(members)
    ]
    tables = tabulate(passes, ["pass", "runs", "help"]), tabulate(kernels, ["target", "kernel, best first", "help"])
    return "\n\n".join(tables)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="attnpass", description="A torch.compile backend for attention masks.")
    parser.add_argument("--version", action="version", version=f"attnpass {machine.version_of('attnpass')}")
    commands = parser.add_subparsers(dest="command", required=True)
    summaries = {
        "passes": "List each pass and kernel with its help.",
        "selfcheck": "Run each kernel of this machine's device against eager, and print a table for a bug report.",
    }
    for name, summary in summaries.items():
        commands.add_parser(name, help=summary, description=summary).add_argument(
            "--import",
            dest="imports",
            action="append",
            default=[],
            metavar="MODULE",
            help="first import this module or .py file, which registers passes or kernels of your own",
        )
    summary = "Build the native CPU kernel into its cache, so that later processes need no compiler for it."
    commands.add_parser("build", help=summary, description=summary)
    check = commands.choices["selfcheck"]
    check.add_argument("--device", help="such as cpu or cuda:1; by default the first of cuda, mps, npu and cpu")
    check.add_argument("--kernel", action="append", default=[], metavar="NAME", help="only this kernel; may repeat")
    check.add_argument("--case", action="append", default=[], metavar="TEXT", help="only cases with this in their name")
    check.add_argument("--compiler", metavar="NAME", help="a Dynamo backend in the place of the device's default")
    check.add_argument(
        "--timeout", type=float, default=300, metavar="SECONDS", help="for one cell of the table (default: %(default)s)"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status: 1 for a wrong result or a crash, 2 for a bad argument."""
    parser = _parser()
    given = parser.parse_args(argv)
    if given.command == "build":
        try:
            print(build.fill_cache())
        except (OSError, RuntimeError) as error:
            parser.exit(1, f"attnpass: the native CPU kernel could not be built. {error}\n")
        return 0
    try:
        workers.load(given.imports)
        if given.command == "passes":
            print(listing())
            return 0
        job = workers.Job(given.device, given.compiler, tuple(given.imports), given.timeout)
        return selfcheck.run(job, given.kernel, given.case)
    except ConfigError as error:
        parser.exit(2, f"attnpass: {error}\n")


if __name__ == "__main__":
    sys.exit(main())
