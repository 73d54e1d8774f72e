"""The differential fuzzer, for as long as you like: python -m tests.fuzz --minutes 15"""

import argparse
import collections
import faulthandler
import itertools
import sys
import time
import traceback
import warnings

from tests.fuzz.compare import run_seed
from tests.fuzz.programs import write_program

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--minutes", type=float, default=1)
parser.add_argument("--first-seed", type=int, default=1000)
parser.add_argument("--compiler", default="eager")
arguments = parser.parse_args()
warnings.filterwarnings("ignore", module="torch|tests")
faulthandler.enable()

outcomes, deadline = collections.Counter(), time.monotonic() + 60 * arguments.minutes
for seed in itertools.count(arguments.first_seed):
    print(f"seed {seed}", end="\r", file=sys.stderr)  # what is left on the screen after a crash
    faulthandler.dump_traceback_later(120, exit=True)  # a hang is a finding too
    try:
        outcomes[run_seed(seed, arguments.compiler)] += 1
    except Exception as error:
        outcomes["FAILED"] += 1
        program = write_program(seed)
        print(f"seed {seed}: {program.dtype}, {program.kernel}, dynamic={program.dynamic}\n{program.source}")
        print("".join(traceback.format_exception(error.__cause__ or error, limit=-3, chain=False))[:1500], flush=True)
    if time.monotonic() > deadline:
        break
print(dict(outcomes))
raise SystemExit(bool(outcomes["FAILED"]))
