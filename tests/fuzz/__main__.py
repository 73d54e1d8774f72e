"""The differential fuzzer, for as long as you like: python -m tests.fuzz --minutes 15"""

from tests.fuzz.command import main
from tests.fuzz.programs import write_program

main(__doc__, write_program)
