"""Folders of labelled photos, and the command without the cost of a new process."""

import click
import pytest
from click.testing import CliRunner

from pixrelay.cli import main
from tests.support.requests import png


def evaluate(*arguments):
    @click.command()
    def command():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("sys.argv", ["pixrelay", "evaluate", *map(str, arguments)])
            main()

    return CliRunner().invoke(command, catch_exceptions=False)


def fill(folder, colours_by_folder):
    for name, colours in colours_by_folder.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number, colour in enumerate(colours):
            (folder / name / f"{number}.png").write_bytes(png(colour))
    return folder
