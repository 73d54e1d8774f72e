"""Runs a model once, and reports on its attention."""

from collections.abc import Callable
from typing import Any

from attnpass import config
from attnpass.backend import Backend
from attnpass.compat.apart import compiled_apart
from attnpass.errors import ConfigError
from attnpass.report.summary import Report


def explain(model: Callable[..., Any], **options: Any) -> Callable[..., Report]:
    """`explain(model, **options)(*args, **kwargs)`. A compiled model keeps its options, under those given here."""
    check_arguments(model, options)

    def run(*args: Any, **kwargs: Any) -> Report:
        report = Report()
        with compiled_apart(model, Backend(report, previews=True), options) as compiled:
            compiled(*args, **kwargs)
        return report

    return run


def check_arguments(model: object, options: config.Settings) -> None:
    if not callable(model):
        raise ConfigError(f"The model must be a module or another callable, not {type(model).__name__}.")
    config.resolve(options)
