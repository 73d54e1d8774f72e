import pytest

from tests.fuzz.compare import run_program
from tests.fuzz.programs import write_program


@pytest.mark.parametrize("first", range(0, 160, 20))
def test_random_programs_equal_eager(first):
    outcomes = [run_program(write_program(seed)) for seed in range(first, first + 20)]
    assert sum(outcome in ("cpu_flash", "sliced_sdpa", "sdpa") for outcome in outcomes) >= 14, outcomes
