"""The command that measures how right a server's answers are."""

import sys
from pathlib import Path
from typing import Any

import click

from pixrelay.cli.calling import format_option, server_options, tile_options
from pixrelay.cli.files import is_writable
from pixrelay.cli.options import Share
from pixrelay.settings import FILE


@click.command()
@click.argument("photos")
@click.option(
    "--against",
    metavar="URL",
    help="A candidate to compare with --url: by agreement, and by accuracy if there are labels. "
    "Either URL may end in /v2/models/NAME or /v2/models/NAME/versions/N. This one's model "
    "defaults to that of --url, and both get --api-key.",
)
@click.option(
    "--max-drop",
    type=Share(),
    metavar="SHARE",
    help="Fail unless the 95% interval shows that the accuracy or mAP of --against is at most this "
    "much below that of --url. 0.01 is one point.",
)
@click.option(
    "--min-accuracy",
    type=Share(),
    metavar="SHARE",
    help="Fail unless the lower end of the 95% interval of the accuracy or mAP is at least this. "
    "With --against, it judges that model.",
)
@click.option(
    "--min-agreement",
    type=Share(),
    metavar="SHARE",
    help="Fail unless the lower end of the agreement's 95% interval is at least this.",
)
@click.option(
    "--annotations",
    type=FILE,
    help="A detector's true boxes, in COCO's format. Default: the only JSON file in PHOTOS.",
)
@click.option(
    "--mistakes",
    type=click.Path(path_type=Path),
    metavar="FILE.csv",
    help="List here the photos that a model answered wrongly.",
)
@tile_options
@format_option("json")
@server_options
def evaluate(
    photos: str,
    against: str | None,
    max_drop: float | None,
    min_accuracy: float | None,
    min_agreement: float | None,
    annotations: Path | None,
    mistakes: Path | None,
    tile: int | None,
    overlap: float | None,
    form: str,
    **server: Any,
) -> None:
    """Measure a model's accuracy, or compare two models, with 95% intervals.

    PHOTOS is a folder or a bucket. For a classifier's accuracy, it has a subfolder for each class.
    The exit status is 1 if a gate fails, or if any photo has no answer.

    \b
      pixrelay evaluate val/ --url http://HOST:8080 --mistakes mistakes.csv
      pixrelay evaluate val2017/ --annotations instances_val2017.json
      pixrelay evaluate val/ --url http://HOST:8080/v2/models/pets/versions/1 \\
                         --against http://HOST:8080/v2/models/pets/versions/2 --max-drop 0.01
    """
    import asyncio

    from pixrelay.cli.mistakes import write_mistakes
    from pixrelay.cli.report import Report
    from pixrelay.cli.scoring import Job, score
    from pixrelay.stores.places import is_url

    if not (is_url(photos) or Path(photos).is_dir()):
        raise click.BadParameter(f"there is no folder {photos!r}", param_hint="PHOTOS")
    comparing = _given({"--max-drop": max_drop, "--min-agreement": min_agreement})
    if comparing and not against:
        raise click.UsageError(f"{min(comparing)} needs --against")
    if mistakes and (mistakes.suffix.lower() != ".csv" or not is_writable(mistakes)):
        raise click.BadParameter("expected FILE.csv in a writable folder", param_hint="--mistakes")
    label_flags = _given(
        {
            "--max-drop": max_drop,
            "--min-accuracy": min_accuracy,
            "--mistakes": mistakes,
            "--annotations": annotations,
        }
    )
    options = _given({"tile": tile, "overlap": overlap})
    found = asyncio.run(score(Job(photos, against, annotations, options, [*label_flags]), **server))
    report = Report(found, min_agreement, min_accuracy, max_drop)
    click.echo(report.as_json() if form == "json" else report.as_text())
    if mistakes:
        write_mistakes(mistakes, found)
    if found.stopped:
        raise found.stopped
    sys.exit(0 if report.has_passed else 1)


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
