"""The types of Inductor's options. torch.compile checks only the plain ones, and only once Inductor is reached."""

import types
import typing
from typing import Any, Literal

import torch._inductor.config

_SCALARS = (bool, int, float, str, types.NoneType)


def inductor_option_types(name: str) -> tuple[type, ...]:
    """The types that the option takes; `object` where torch's annotation is too involved to hold a value to."""
    annotation = torch._inductor.config.get_type(name)  # type: ignore[attr-defined]
    if isinstance(annotation, type) and typing.get_origin(annotation) is None:
        return (object if annotation is Any else annotation,)
    members = _members(annotation)
    return tuple(dict.fromkeys(members)) if all(member in _SCALARS for member in members) else (object,)


def _members(annotation: Any) -> list[Any]:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        return [type(value) for value in parts]
    if origin in (typing.Union, types.UnionType):
        return [member for part in parts for member in _members(part)]
    # Stock torch takes any number for an optional one.
    return [annotation, bool, int, float] if annotation in (bool, int, float) else [annotation]
