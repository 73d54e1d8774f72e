"""Import this fixture into a test file that registers passes or kernels."""

import pytest

import attnpass
from attnpass import config, pipeline
from attnpass.extension import registry


@pytest.fixture(autouse=True)
def _unregistered(monkeypatch):
    monkeypatch.setattr(pipeline, "_warned_of", set())
    monkeypatch.setattr(config, "_defaults", {})
    yield
    for name in list(registry._registered):
        attnpass.unregister(name)
