"""Turns the settings' definitions into flags and variables, and parsed values into settings."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, TypeVar

import click

from pixrelay.settings import DescriptionSettings

S = TypeVar("S", bound=DescriptionSettings)
F = TypeVar("F", bound=Callable[..., Any])


class Share(click.FloatRange):
    def __init__(self) -> None:
        super().__init__(0, 1)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(share := super().convert(value, param, ctx)):  # NaN passes any range.
            self.fail("expected a number from 0 to 1", param, ctx)
        return share


def flags_of(setting: Field[Any]) -> list[str]:
    return [f"--{setting.name.replace('_', '-')}", *setting.metadata["flags"]]


def variables_of(setting: Field[Any]) -> list[str]:
    return [f"PIXRELAY_{setting.name.upper()}", *setting.metadata["variables"]]


def options_for(
    *kinds: type[DescriptionSettings], without: Collection[str] = (), **helps: str
) -> Callable[[F], F]:
    """A decorator that gives a command one option for each setting. `helps` rewords some."""
    settings = {setting.name: setting for kind in kinds for setting in fields(kind)}

    def decorate(command: F) -> F:
        for name, setting in reversed(settings.items()):
            if name not in without:
                command = _option(setting, helps.get(name, setting.metadata["help"]))(command)
        return command

    return decorate


def _option(setting: Field[Any], text: str) -> Callable[[F], F]:
    about = setting.metadata
    # A switch may stand alone or take a value, as KServe's do.
    switch: Any = {"is_flag": False, "flag_value": "true"} if about["type"] is bool else {}
    values: Any = {"type": about["type"], "default": setting.default}
    if about["is_single"]:
        values |= {"type": _WholeText(), "callback": _only_value}
    return click.option(
        setting.name,
        *flags_of(setting),
        multiple=about["is_single"] or isinstance(setting.default, tuple),
        envvar=variables_of(setting),
        metavar=about["metavar"],
        help=text,
        show_default=bool(setting.default),
        **values,
        **switch,
    )


class _WholeText(click.types.StringParamType):
    def split_envvar_value(self, rv: str) -> list[str]:
        return [rv]


def _only_value(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> str | None:
    if len({*values}) > 1:
        raise click.BadParameter("it can be given only once; put the models in one place")
    return values[0] if values else None


def settings_from(kind: type[S], values: Mapping[str, Any]) -> S:
    return kind(**{f.name: _absolute(values[f.name]) for f in fields(kind) if f.name in values})


def _absolute(value: Any) -> Any:
    """An archive changes the working folder, and keys and certificates are read again later."""
    if isinstance(value, tuple):
        return tuple(map(_absolute, value))
    return value.absolute() if isinstance(value, Path) else value
