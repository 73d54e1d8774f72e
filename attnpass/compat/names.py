"""Looks a private name of torch up when it is needed, so that a rename costs only the feature that uses it."""

from pkgutil import resolve_name
from typing import Any

import torch

from attnpass.errors import Declined


def private(name: str) -> Any:
    """The object at this dotted path. Raises Declined if this torch has none."""
    try:
        return resolve_name(name.replace("torch.ops.", "torch:ops.", 1))
    except (ImportError, AttributeError) as error:
        raise Declined(f"It needs {name}, which torch {torch.__version__} does not have.") from error
