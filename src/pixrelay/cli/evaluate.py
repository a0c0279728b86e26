"""The command that measures how right a server's answers are."""

import json
import math
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from pixrelay.cli.calling import format_option, server_options
from pixrelay.cli.records import printable
from pixrelay.settings import FILE

_WIDEST_SURE_INTERVAL = 0.15
_VERDICTS = {
    "above": "It is at least",
    "below": "It is below",
    "undecided": "Too few photos to decide whether it is at least",
}


@click.command()
@click.argument("photos", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--against",
    metavar="URL",
    help="Compare with this server's answers, which needs no labels. Either URL may end in "
    "/v2/models/NAME or /v2/models/NAME/versions/N, and both get --api-key.",
)
@click.option(
    "--min-agreement",
    type=click.FloatRange(0, 1),
    metavar="SHARE",
    help="Fail unless the lower end of the agreement's 95% interval is at least this.",
)
@click.option(
    "--annotations",
    type=FILE,
    help="A detector's true boxes, in COCO's format. Default: the only JSON file in PHOTOS.",
)
@format_option("json")
@server_options
def evaluate(
    photos: Path,
    against: str | None,
    min_agreement: float | None,
    annotations: Path | None,
    form: str,
    **server: Any,
) -> None:
    """Measure a model's accuracy, or its agreement with another, with 95% intervals.

    For a classifier's accuracy, PHOTOS has a subfolder for each class. The exit status is 1 if any
    photo has no answer.

    \b
      pixrelay evaluate val/ --url http://HOST:8080
      pixrelay evaluate val2017/ --annotations instances_val2017.json
      pixrelay evaluate photos/ --url http://HOST:8080/v2/models/pets/versions/1 \\
                            --against http://HOST:8080/v2/models/pets/versions/2
    """
    import asyncio

    from pixrelay.cli.scoring import score

    if against and annotations:
        raise click.UsageError("--against compares two answers, and takes no --annotations")
    if min_agreement is not None and not against:
        raise click.UsageError("--min-agreement needs --against")
    found, stopped = asyncio.run(score(photos, against, annotations, **server))
    verdict = None if min_agreement is None else found.figures[0].against(min_agreement)
    is_unknown = math.isnan(found.figures[0].value)
    if stopped:
        verdict = verdict and "undecided"
        found.notes.append("This result is partial: the first photos may be unlike the rest.")
    elif is_unknown:
        found.notes.append("These photos gave nothing to measure; give others.")
    elif verdict:
        found.notes.append(f"{_VERDICTS[verdict]} {min_agreement}.")
    elif any(each.high - each.low > _WIDEST_SURE_INTERVAL for each in found.figures):
        found.notes.append("Too few photos to decide much: a few hundred give a surer figure.")

    if form == "json":
        known = [asdict(each) for each in found.figures if not math.isnan(each.value)]
        click.echo(json.dumps({**asdict(found), "figures": known, "verdict": verdict}, indent=2))
    else:
        title = f"{' against '.join(found.models)}, on {found.answered} photos"
        for line in (title, *map(str, found.figures), *found.notes):
            click.echo(printable(line))
    if stopped:
        raise stopped
    sys.exit(1 if found.failed or is_unknown or verdict in ("below", "undecided") else 0)
