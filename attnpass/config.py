"""The settings, and the layers that they come from: options, `use`, `set_defaults`, the environment, a file."""

import contextlib
import contextvars
import dataclasses
import os
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attnpass import compat
from attnpass.errors import ConfigError, unknown_name
from attnpass.lowering import TARGETS, kernel_names
from attnpass.passes import PASSES

Settings = Mapping[str, Any]
_ENVIRONMENT = {"dump_dir": "ATTNPASS_DUMP_DIR", "config": "ATTNPASS_CONFIG"}


@dataclass(frozen=True)
class Config:
    passes: tuple[str, ...] = ("default",)
    kernels: tuple[str, ...] = ()
    target: str | None = None
    compiler: str | None = None
    dump_dir: Path | None = None
    strict: bool = False
    inductor: Settings = dataclasses.field(default_factory=dict)

    @property
    def pass_names(self) -> list[str]:
        """In the order in which they run."""
        return [name for name, x in PASSES.items() if name in self.passes or (x.exact and "default" in self.passes)]


def _name(kind: str, known: Callable[[], Collection[str]]) -> Callable[[str, Any], str]:
    def check(option: str, value: Any) -> str:
        if not isinstance(value, str):
            raise ConfigError(f"Option {option!r} takes the name of a {kind}, not {value!r}.")
        if value not in known():
            raise unknown_name(kind, value, known())
        return value

    return check


def _names(kind: str, known: Callable[[], Collection[str]]) -> Callable[[str, Any], tuple[str, ...]]:
    def check(option: str, value: Any) -> tuple[str, ...]:
        if not isinstance(value, list | tuple):
            raise ConfigError(f"Option {option!r} takes a list of names, such as [{min(known())!r}], not {value!r}.")
        return tuple(_name(kind, known)(option, item) for item in value)

    return check


def _path(option: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ConfigError(f"Option {option!r} takes a path, not {value!r}.")
    return Path(value).expanduser()


def _flag(option: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ConfigError(f"Option {option!r} takes true or false, not {value!r}.")
    return value


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "passes": _names("pass", lambda: [*PASSES, "default"]),
    "kernels": _names("kernel", kernel_names),
    "target": _name("target", lambda: TARGETS),
    "compiler": _name("compiler", compat.backend_names),
    "dump_dir": _path,
    "strict": _flag,
    "config": _path,
}


def checked(options: Settings) -> dict[str, Any]:
    """Validate one layer. None stands for a setting's default; what is not ours must be Inductor's."""
    result = {}
    for option, value in options.items():
        if option in _CHECKS:
            result[option] = None if value is None else _CHECKS[option](option, value)
        elif (name := str(option).replace("-", "_")) in compat.inductor_option_names():
            result[name] = value
        else:
            raise unknown_name("option", option, [*_CHECKS, *compat.inductor_option_names()], listed=_CHECKS)
    return result


def _read(path: Path) -> dict[str, Any]:
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        shared_file = path.name == "pyproject.toml" or "tool" in document
        table = document.get("tool", {}).get("attnpass") if shared_file else document
        if not isinstance(table, dict):
            raise ConfigError("It has no [tool.attnpass] table.")
        if "config" in table:
            raise ConfigError("A config file cannot name another one.")
        settings = checked(table)
    except (OSError, ValueError, AttributeError) as error:
        raise ConfigError(f"Cannot use the config file {path}: {error}") from error
    if "dump_dir" in settings:
        settings["dump_dir"] = path.parent / settings["dump_dir"]
    return settings


_defaults: dict[str, Any] = {}
_scoped: contextvars.ContextVar[Settings] = contextvars.ContextVar("attnpass_settings", default={})  # noqa: B039


def set_defaults(**options: Any) -> None:
    """Change settings for the whole process. `None` takes a setting back."""
    _defaults.update(checked(options))
    for option in [option for option, value in _defaults.items() if value is None]:
        del _defaults[option]


@contextlib.contextmanager
def use(**options: Any) -> Iterator[None]:
    """Change settings for the calls that this thread makes inside the block."""
    token = _scoped.set({**_scoped.get(), **checked(options)})
    try:
        yield
    finally:
        _scoped.reset(token)


def in_force() -> dict[str, Any]:
    """What `set_defaults` and `use` say right now."""
    return {**_defaults, **_scoped.get()}


def resolve(options: Settings) -> Config:
    environment = checked({option: os.environ[name] for option, name in _ENVIRONMENT.items() if os.environ.get(name)})
    settings = {**environment, **in_force(), **checked(options)}
    if (file := settings.pop("config", None)) is not None:
        settings = {**_read(file), **settings}
    ours = {option: value for option, value in settings.items() if option in _CHECKS and value is not None}
    return Config(**ours, inductor={option: value for option, value in settings.items() if option not in _CHECKS})
