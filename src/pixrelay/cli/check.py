"""The command that shows what `serve` would do, and starts no server."""

import json
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pixrelay.cli.options import options_for, settings_from
from pixrelay.cli.records import Record, printable
from pixrelay.cli.services import HOP
from pixrelay.errors import PixrelayError
from pixrelay.process.optional import require
from pixrelay.settings import FILE, PredictorSettings, TransformerSettings

if TYPE_CHECKING:
    from pixrelay.serving.data_plane import DataPlane

_LONGEST_ANSWER = 500  # characters


@click.command()
@click.argument("photos", nargs=-1, type=FILE)
@options_for(PredictorSettings, TransformerSettings, without=HOP)
def check(photos: tuple[Path, ...], **values: Any) -> None:
    """Load the models as serve would, and print each decision and the answers for PHOTOS.

    No port is opened. The exit status is 0 if serve would start.
    """
    from pixrelay import lifecycle

    settings = settings_from(PredictorSettings, values)
    if (front := settings_from(TransformerSettings, values)).forward_header:
        require("pixrelay_transformer.forwarding").Forwarding(front)  # it refuses some names
    files = [(str(photo), photo.read_bytes()) for photo in photos]  # loading an archive may chdir
    registry = require("pixrelay_predictor.registry").create(settings, is_front=True)
    # The report says all that the log would at `info`.
    quiet = replace(settings, log_level="warning") if settings.log_level == "info" else settings
    lifecycle.run_without_ports(quiet, registry, lambda plane: _report(plane, files))


async def _report(plane: "DataPlane", files: list[tuple[str, bytes]]) -> None:
    from pixrelay.fronts.direct import answer
    from pixrelay.resolver.decisions import decisions

    for name in await plane.registry.names({}):
        try:
            model = await plane.model_info(name, "", {})
        except PixrelayError:  # under lazy control, where one model doesn't stop the start
            click.echo(f"{name} can't be served")
            continue
        total = sum(model.traffic.values())
        for version in model.versions:
            share = model.traffic.get(version, 0) / (total or 1)
            click.echo(f"{name}, version {version} ({share:.0%} of the traffic)" if total else name)
            for decision in decisions(await plane.model_info(name, version, {})):
                click.echo(printable(f"  {decision}"))
            for path, data in files:
                try:
                    text = _shown(Record(path, await answer(plane, name, version, data)))
                except PixrelayError as error:
                    text = f"error {error.http_status}: {error}"
                click.echo(printable(f"  {path}: {text}"))


def _shown(record: Record) -> str:
    if findings := record.findings:
        places = [f" {[*map(round, entry['box'].values())]}" for entry in record.boxes]
        shown = zip_longest(findings, places, fillvalue="")
        return ", ".join(f"{finding[0]} {finding[1]:.4f}{place}" for finding, place in shown)
    text = json.dumps(record.answer, ensure_ascii=False)
    return text if len(text) <= _LONGEST_ANSWER else f"{text[:_LONGEST_ANSWER]}..."
