"""The exceptions of attnpass."""

import difflib
from collections.abc import Iterable


class Declined(Exception):
    """A step does not apply here. The message is a sentence for the report. A user's kernel or pass may raise it."""


class ConfigError(ValueError):
    """A setting is unknown or has a value that cannot be used, or a pass or kernel cannot be registered."""


class NoKernelError(RuntimeError):
    """Under `strict`, an attention site got no kernel."""


class AttnpassWarning(UserWarning):
    """attnpass took a slower route, or left a graph alone after a failure of its own."""


def unknown_name(kind: str, name: object, known: Iterable[str], listed: Iterable[str] | None = None) -> ConfigError:
    """The error for a misspelt name. `listed` replaces `known` in the message when that is too long to print."""
    names = sorted(known)
    guess = "".join(f" Did you mean {x!r}?" for x in difflib.get_close_matches(str(name).lower(), names, n=1))
    choices = ", ".join(sorted(listed or names))
    return ConfigError(f"Unknown {kind} {name!r}.{guess} attnpass has: {choices}.")
