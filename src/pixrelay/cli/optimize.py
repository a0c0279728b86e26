"""The command that writes a ready-to-serve model folder."""

from pathlib import Path
from typing import Any

import click

from pixrelay.cli.options import Share, options_for, settings_from
from pixrelay.process.optional import require
from pixrelay.settings import ModelSettings, choice
from pixrelay.stores.places import is_url


@click.command()
@options_for(
    ModelSettings,
    without=("engine", "device", "precision", "cache_dir", "cache_limit", "max_batch_size"),
    model="The one model to optimize, in any form that serve takes, or a repository's version.",
    model_name="The name that the folder is served under. Default: the model's short name.",
)
@click.option(
    "--output",
    type=click.Path(file_okay=False),
    required=True,
    help="Folder to write: new, empty, or written by this command before.",
)
@click.option(
    "--engine",
    type=choice("auto", "openvino"),
    default="auto",
    help="With openvino, also accept 64-bit integer inputs, and an ONNX file that can't be "
    "checked.",
)
@click.option(
    "--calibration",
    metavar="PHOTOS",
    help="A folder or bucket of photos like those that will be served. With it, faster builds are "
    "tried, and the fastest that passes --min-agreement is written.",
)
@click.option("--int8", is_flag=True, help="Consider only builds with INT8; needs --calibration.")
@click.option(
    "--min-agreement",
    type=Share(),
    metavar="SHARE",
    default=0.9,
    help="How well a build must agree with FP32, both on the photos used to choose it and on "
    "held-out ones. If there are too few photos to decide, it only warns.",
)
def optimize(
    output: str, int8: bool, calibration: str | None, min_agreement: float, **values: Any
) -> None:
    """Write a model folder that starts at once and needs no torch, and find its fastest build."""
    if int8 and not calibration:
        raise click.UsageError("--int8 needs --calibration PHOTOS")
    if is_url(output):
        raise click.BadParameter("give a local folder, and upload it", param_hint="--output")
    if calibration is not None and not (is_url(calibration) or Path(calibration).is_dir()):
        raise click.BadParameter(f"{calibration!r} is no folder", param_hint="--calibration")
    settings = settings_from(ModelSettings, values)
    command = require("pixrelay_predictor.optimize")
    command.optimize(settings, Path(output), calibration, min_agreement, only_int8=int8)
