import inspect

import pytest
from attn_gym import masks, mods

from tests.lowering.mps import corpus
from tests.lowering.mps.attention import compare, operands, runs_in_shader
from tests.lowering.mps.corpus import CASES, uncompiled_flex

# erf and a custom op: the shader has neither, and nothing exact replaces them.
OUTSIDE_THE_SHADER = {"gym_activation", "gym_approximate_softcap"}


def test_corpus_has_every_generator_of_attn_gym():
    source = inspect.getsource(corpus)
    names = [name for module in (masks, mods) for name in vars(module) if name.startswith("generate_")]
    assert [name for name in names if name not in source] == []
    assert len(OUTSIDE_THE_SHADER) <= len(CASES) / 10


@pytest.mark.parametrize("name", CASES)
def test_equals_eager(name, shaders):
    with uncompiled_flex():
        site = compare(CASES[name](), *operands()).site
    assert runs_in_shader(site) == bool(shaders) == (name not in OUTSIDE_THE_SHADER), site
