import pytest

from tests.mps.attention import compare, operands, runs_in_shader
from tests.mps.corpus import CASES, uncompiled_flex

# erf and a custom op: the shader has neither, and nothing exact replaces them.
OUTSIDE_THE_SHADER = {"gym_activation", "gym_approximate_softcap"}


@pytest.mark.parametrize("name", CASES)
def test_equals_eager(name, shaders):
    with uncompiled_flex():
        site = compare(CASES[name](), *operands()).site
    assert runs_in_shader(site) == bool(shaders) == (name not in OUTSIDE_THE_SHADER), site
