import pytest

from tests.fuzz.compare import run_seed


@pytest.mark.parametrize("first", range(0, 160, 20))
def test_random_programs_equal_eager(first):
    outcomes = [run_seed(seed) for seed in range(first, first + 20)]
    assert sum(outcome in ("cpu_flash", "sliced_sdpa", "sdpa") for outcome in outcomes) >= 14, outcomes
