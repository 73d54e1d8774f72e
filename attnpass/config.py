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
from attnpass.compat.options import inductor_option_types
from attnpass.errors import ConfigError, unknown_name
from attnpass.lowering import TARGETS, kernel_names
from attnpass.passes import BUILT_IN, PASSES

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
        """In the order in which they run. The user's come first, as listed, so that ours work on their result."""
        users = [name for name in dict.fromkeys(self.passes) if name in PASSES and name not in BUILT_IN]
        default = "default" in self.passes
        return users + [name for name in BUILT_IN if name in self.passes or (default and PASSES[name].exact)]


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
            example = value if isinstance(value, str) and value in known() else min(known())
            raise ConfigError(f"Option {option!r} takes a list of names, such as [{example!r}], not {value!r}.")
        return tuple(_name(kind, known)(option, item) for item in value)

    return check


def _path(option: str, value: Any) -> Path:
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(text, str) or not text.strip():
        raise ConfigError(f"Option {option!r} takes a path, not {value!r}.")
    if min(text) < " ":
        raise ConfigError(
            f"Option {option!r} has a control character: {text!r}. Between double quotes a backslash starts an escape, "
            "so write the path with forward slashes."
        )
    return Path(os.path.expanduser(text))


def _flag(option: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ConfigError(f"Option {option!r} takes true or false, not {value!r}.")
    return value


def _inductor_value(option: str, value: Any) -> Any:
    kinds = inductor_option_types(option)
    if not isinstance(value, kinds):
        raise ConfigError(f"Inductor's option {option!r} takes a value of type {kinds[0].__name__}, not {value!r}.")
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
    if not isinstance(options, Mapping):
        raise ConfigError(f"The options must be a dict, not {options!r}.")
    result = {}
    for option, value in options.items():
        name = str(option).replace("-", "_")
        if name in _CHECKS:
            result[name] = None if value is None else _CHECKS[name](name, value)
        elif name in compat.inductor_option_names():
            result[name] = None if value is None else _inductor_value(name, value)
        else:
            raise unknown_name("option", option, [*_CHECKS, *compat.inductor_option_names()], listed=_CHECKS)
    return result


def _our_table(document: dict[str, Any], path: Path) -> dict[str, Any]:
    if path.name != "pyproject.toml" and "tool" not in document:
        return document
    table = document["tool"].get("attnpass") if isinstance(document.get("tool"), dict) else None
    if not isinstance(table, dict):
        raise ConfigError("It has no [tool.attnpass] table.")
    if stray := [key for key in document if key.replace("-", "_") in _CHECKS]:
        raise ConfigError(f"The key {stray[0]!r} stands outside its [tool.attnpass] table.")
    return table


def _undotted(table: Settings) -> dict[str, Any]:
    """TOML reads Inductor's `triton.cudagraphs = true` as a table named triton."""
    groups = {name.partition(".")[0] for name in compat.inductor_option_names() if "." in name}
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict) and key in groups:
            flat |= {f"{key}.{inner}": item for inner, item in value.items()}
        elif isinstance(value, dict) and key not in (*_CHECKS, *compat.inductor_option_names()):
            raise ConfigError(f"Unknown table [{key}]. The keys stand at the top level, or under [tool.attnpass].")
        else:
            flat[key] = value
    return flat


def _migrated(table: dict[str, Any]) -> dict[str, Any]:
    """Files written for 0.1.0 may name `varlen`, whose sites `gpu_flash` takes."""
    if isinstance(names := table.get("kernels"), list) and "varlen" not in kernel_names():
        table["kernels"] = ["gpu_flash" if name == "varlen" else name for name in names]
    return table


def _read(path: Path, origin: str) -> dict[str, Any]:
    try:
        table = _our_table(tomllib.loads(path.read_text(encoding="utf-8-sig")), path)
        if "config" in table:
            raise ConfigError("A config file cannot name another one.")
        settings = checked(_migrated(_undotted(table)))
    except UnicodeDecodeError as error:
        raise ConfigError(f"Cannot use the config file {path}{origin}: save it as UTF-8 ({error}).") from error
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"Cannot use the config file {path}{origin}: it is not valid TOML. {error}") from error
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot use the config file {path}{origin}: {error}") from error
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


def _environment() -> dict[str, Path]:
    return {option: _path(name, os.environ[name]) for option, name in _ENVIRONMENT.items() if os.environ.get(name)}


def resolve(options: Settings) -> Config:
    # What is in force is checked again, because a name in it may have been unregistered since.
    given = {**checked(in_force()), **checked(options)}
    settings = {**_environment(), **given}
    if (file := settings.pop("config", None)) is not None:
        settings = {**_read(file, "" if "config" in given else f" (from {_ENVIRONMENT['config']})"), **settings}
    ours = {option: value for option, value in settings.items() if option in _CHECKS and value is not None}
    # For some of Inductor's options None is a value like any other.
    inductor = {
        option: value
        for option, value in settings.items()
        if option not in _CHECKS and isinstance(value, inductor_option_types(option))
    }
    return Config(**ours, inductor=inductor)
