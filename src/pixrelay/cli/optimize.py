"""The command that writes a ready-to-serve model folder."""

from pathlib import Path
from typing import Any

import click

from pixrelay.cli.options import options_for, settings_from
from pixrelay.process.optional import require
from pixrelay.settings import ModelSettings, choice


@click.command()
@options_for(
    ModelSettings, without=("engine", "device", "precision", "cache_dir", "max_batch_size")
)
@click.option(
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    required=True,
    help="Folder to write: new, empty, or written by this command before.",
)
@click.option(
    "--engine",
    type=choice("auto", "openvino"),
    default="auto",
    help="openvino also accepts 64-bit integer inputs, and an ONNX file that can't be checked.",
)
@click.option("--int8", is_flag=True, help="Quantize to INT8; needs --calibration.")
@click.option(
    "--calibration",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Photos like those that will be served. At least half are held out to judge INT8.",
)
@click.option(
    "--min-agreement",
    type=click.FloatRange(0, 1),
    default=0.9,
    help="Write nothing if INT8 agrees with FP32 less than this on the held-out photos. "
    "Too few photos to decide cost only a warning.",
)
def optimize(
    output: Path, int8: bool, calibration: Path | None, min_agreement: float, **values: Any
) -> None:
    """Write a model folder that starts at once and needs no torch."""
    if int8 != bool(calibration):
        raise click.UsageError("--int8 and --calibration DIR must be given together")
    settings = settings_from(ModelSettings, values)
    require("pixrelay_predictor.optimize").optimize(settings, output, calibration, min_agreement)
