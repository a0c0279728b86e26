"""`pixrelay optimize`: converts a model once, into a folder that serves without torch."""

import math
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from pixrelay.errors import StartupError, first_line
from pixrelay.evaluation.figures import Figure
from pixrelay.settings import ModelSettings
from pixrelay_predictor.conversion import folder
from pixrelay_predictor.conversion.folder import Conversion
from pixrelay_predictor.conversion.onnx_file import read_onnx
from pixrelay_predictor.engines.openvino_engine import OpenVinoEngine
from pixrelay_predictor.loading import explained
from pixrelay_predictor.outputs import complete, hold_to
from pixrelay_predictor.probing import attempt
from pixrelay_predictor.scores import with_scores
from pixrelay_predictor.sources import (
    OPTIMIZED_MANIFEST,
    Kind,
    ModelSource,
    model_sources,
    read_json,
)
from pixrelay_predictor.storage.urls import with_downloads


def optimize(
    settings: ModelSettings, output: Path, calibration: Path | None, min_agreement: float
) -> None:
    """With `calibration`, a folder of photos, the model is quantized to INT8."""
    with ExitStack() as downloads:
        _optimize(with_downloads(settings, downloads), output, calibration, min_agreement)


def _optimize(
    settings: ModelSettings, output: Path, calibration: Path | None, min_agreement: float
) -> None:
    source, *others = model_sources(settings)
    if others:
        raise StartupError("optimize takes one --model at a time")
    _check_output(output)
    if calibration:
        with explained(source):  # a missing extra is reported before any work is done
            from pixrelay_predictor.conversion.int8 import find_photos, quantize
        photos = find_photos(calibration)

    console = Console(stderr=True)
    with console.status("Converting"), explained(source):
        conversion = _convert(source, settings)
    if calibration:
        conversion, report = quantize(conversion, photos, console)
        print(report)
        _judge(report.agreement, min_agreement)
    _write(conversion, output)
    print(f"Wrote {source.name} in {conversion.quantization or 'FP32'}. Serve it with:")
    print(f"  pixrelay serve --model {output}")


def _judge(agreement: Figure, least: float) -> None:
    if least and math.isnan(agreement.value):
        raise StartupError("INT8 can't be judged, so nothing was written; give other photos")
    if agreement.against(least) == "undecided":
        print(
            f"Too few photos to decide: the interval holds --min-agreement, {least}, so another "
            "sample might give the other verdict."
        )
    if agreement.value < least:
        raise StartupError(
            f"INT8 agrees too little with FP32 ({agreement.value:.3f}, and --min-agreement is "
            f"{least}), so nothing was written; try other photos, or leave --int8 out"
        )


def _convert(source: ModelSource, settings: ModelSettings) -> Conversion:
    read = read_onnx if source.kind is Kind.ONNX else _of_module
    conversion, engine = read(source, replace(settings, engine="openvino"))
    info = complete(conversion.stated, conversion.outputs, settings)
    trial = attempt(engine, conversion.sample())
    served = hold_to(info, conversion.for_any_rows(engine), [trial.outputs])
    scored = with_scores(info, served, trial, conversion.is_squashed)
    # The folder carries what the settings said, so that serving it needs none of them.
    return replace(conversion, stated=scored if info.task != "raw" else info)


def _of_module(source: ModelSource, settings: ModelSettings) -> tuple[Conversion, OpenVinoEngine]:
    from pixrelay_predictor.conversion.capture import NotConvertibleError
    from pixrelay_predictor.conversion.convert import convert
    from pixrelay_predictor.eager import load_eager

    eager = load_eager(source, settings, "cpu")
    info = complete(eager.model.stated, eager.behaviour.outputs, settings)
    hold_to(info, eager.engine(), [trial.outputs for trial in eager.behaviour.trials])
    try:
        return convert(eager, asked=True)
    except NotConvertibleError as reason:
        raise StartupError(f"OpenVINO can't serve it, as {reason}") from None


def _check_output(output: Path) -> None:
    try:
        if not output.exists() or not any(output.iterdir()):
            return
    except OSError as error:
        raise StartupError(f"can't write to {output}: {first_line(error)}") from None
    manifest = output / OPTIMIZED_MANIFEST
    if not (manifest.is_file() and {"version", "crc32"} <= read_json(manifest).keys()):
        raise StartupError(f"{output} is not empty, and pixrelay optimize did not write it")


def _write(conversion: Conversion, output: Path) -> None:
    # File by file: the folder may be a mount, and a server may have the old weights mapped.
    try:
        output.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output, prefix=".partial-") as draft:
            folder.write(conversion, Path(draft))
            for name in folder.FILES:
                Path(draft, name).replace(output / name)
    except (OSError, RuntimeError) as error:
        raise StartupError(f"can't write to {output}: {first_line(error)}") from None
