"""The command line that the fuzzers share."""

import argparse
import collections
import faulthandler
import itertools
import sys
import time
import traceback
import warnings
from dataclasses import replace

from tests.fuzz.compare import run_program


def main(description, write_program):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--minutes", type=float, default=1)
    parser.add_argument("--programs", type=int, help="stop after so many, if time remains")
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--compiler", default="eager")
    parser.add_argument("--gradients", action="store_true", help="only programs with gradients")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", module="torch|tests")
    faulthandler.enable()

    outcomes, deadline = collections.Counter(), time.monotonic() + 60 * arguments.minutes
    for seed in itertools.count(arguments.first_seed):
        if time.monotonic() > deadline or outcomes.total() == arguments.programs:
            break
        program = write_program(seed)
        if arguments.gradients and not program.gradients:
            continue
        print(f"seed {seed}", end="\r", file=sys.stderr)  # what is left on the screen after a crash
        faulthandler.dump_traceback_later(300, exit=True)  # a hang is a finding too
        try:
            outcomes[run_program(program, arguments.compiler)] += 1
        except Exception as error:
            outcomes["FAILED"] += 1
            print(f"seed {seed}: {replace(program, source='', rng=None)}\n{program.source}")
            print(
                "".join(traceback.format_exception(error.__cause__ or error, limit=-3, chain=False))[:1500], flush=True
            )
    print(dict(outcomes))
    raise SystemExit(bool(outcomes["FAILED"]))
