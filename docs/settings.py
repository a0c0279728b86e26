"""Writes settings.md from the settings' definitions: `make docs`."""

from dataclasses import fields
from pathlib import Path

import click

from pixrelay.cli.options import flags_of, variables_of
from pixrelay.settings import (
    MIB,
    PredictorSettings,
    ServerSettings,
    TransformerSettings,
    size,
)

PAGE = Path(__file__).with_suffix(".md")
INTRODUCTION = """\
<!-- Written by `make docs` from src/pixrelay/settings.py. -->
# Settings

Every setting has three spellings: `--http-port`, `--http_port` (which KServe's controller passes)
and `PIXRELAY_HTTP_PORT`. A flag wins over a variable, and an empty variable counts as unset. A
switch stands alone or takes `true` or `false`. In a variable, spaces separate the values of a
repeatable setting. A size is a number of bytes, or has a unit, as in `512Mi` or `1GiB`. A bad value
stops start-up with one line.

`pixrelay serve` takes the settings of both services, except those that locate the predictor.
"""


def row(setting):
    about, default = setting.metadata, setting.default
    names = ", ".join(f"`{name}`" for name in flags_of(setting) + variables_of(setting)[1:])
    text = about["help"]
    if isinstance(about["type"], click.Choice):
        text += f" One of {', '.join(f'`{choice}`' for choice in about['type'].choices)}."
    if default in (None, ()):
        shown = ""
    elif about["type"] is size:
        gib, rest = divmod(default, 1024 * MIB)
        shown = f"`{default // MIB}Mi`" if rest else f"`{gib}Gi`"
    else:
        shown = f"`{str(default).lower() if isinstance(default, bool) else default}`"
    return f"| {names} | {shown} | {text} |\n"


def render():
    page, listed = INTRODUCTION, set()
    for title, kind in (
        ("Both services", ServerSettings),
        ("Transformer", TransformerSettings),
        ("Predictor", PredictorSettings),
    ):
        own = [setting for setting in fields(kind) if setting.name not in listed]
        listed.update(setting.name for setting in own)
        page += f"\n## {title}\n\n| Setting | Default | Meaning |\n|---|---|---|\n"
        page += "".join(map(row, own))
    return page


if __name__ == "__main__":
    PAGE.write_text(render())
