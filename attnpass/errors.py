"""The exceptions of attnpass."""

import difflib
from collections.abc import Iterable


class Declined(Exception):
    """A step does not apply here. The message is a sentence for the report."""


class ConfigError(ValueError):
    """A setting is unknown, or has a value that cannot be used."""


class NoKernelError(RuntimeError):
    """Under `strict`, an attention site got no kernel."""


class AttnpassWarning(UserWarning):
    """attnpass took a slower route, or left a graph alone after a failure of its own."""


def unknown_name(kind: str, name: object, known: Iterable[str], listed: Iterable[str] | None = None) -> ConfigError:
    """The error for a misspelt name. `listed` replaces `known` in the message when that is too long to print."""
    names = sorted(known)
    (nearest,) = difflib.get_close_matches(str(name).lower(), names, n=1, cutoff=0)
    choices = ", ".join(sorted(listed or names))
    return ConfigError(f"Unknown {kind} {name!r}. Did you mean {nearest!r}? attnpass has: {choices}.")
