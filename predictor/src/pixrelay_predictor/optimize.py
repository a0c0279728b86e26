"""`pixrelay optimize`: converts a model once, into a folder that serves without torch."""

import math
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from pixrelay.errors import StartupError, first_line
from pixrelay.evaluation.figures import Figure
from pixrelay.model.text_files import read_json
from pixrelay.settings import ModelSettings
from pixrelay_predictor.artifact import LoadedModel
from pixrelay_predictor.loading import explained, load
from pixrelay_predictor.loading.specs import model_specs
from pixrelay_predictor.openvino import folder
from pixrelay_predictor.openvino.artifact import OpenVinoArtifact
from pixrelay_predictor.openvino.conversion import Conversion
from pixrelay_predictor.spec import ModelSpec
from pixrelay_predictor.storage.urls import with_downloads


def optimize(
    settings: ModelSettings, output: Path, calibration: Path | None, min_agreement: float
) -> None:
    """With `calibration`, a folder of photos, the model is quantized to INT8."""
    with ExitStack() as downloads:
        spec, *others = model_specs(with_downloads(settings, downloads))
        if others:
            raise StartupError("optimize takes one --model at a time")
        spec = replace(spec, run=replace(spec.run, engine="openvino", cache_dir=None))
        _optimize(spec, output, calibration, min_agreement, asked=settings.engine == "openvino")


def _optimize(
    spec: ModelSpec, output: Path, calibration: Path | None, least: float, *, asked: bool
) -> None:
    """`asked` says that the user chose OpenVINO."""
    _check_output(output)
    if calibration:
        with explained(spec):  # a missing extra is reported before any work is done
            from pixrelay_predictor.openvino.int8 import find_photos, quantize
        photos = find_photos(calibration)

    console = Console(stderr=True)
    with console.status("Converting"):
        model = load(spec)
    conversion = _with_settings(model, spec)
    if not asked and (risk := _risk_in(conversion)):
        raise StartupError(
            f"{risk}. Serve {spec.location} itself, or accept that with --engine openvino"
        )
    if calibration:
        conversion, report = quantize(conversion, model.info, photos, console)
        print(report)
        _judge(report.agreement, least)
    _write(conversion, spec.name, output)
    print(f"Wrote {spec.name} in {conversion.quantization or 'FP32'}. Serve it with:")
    print(f"  pixrelay serve --model {output}")


def _with_settings(model: LoadedModel, spec: ModelSpec) -> Conversion:
    """The folder states what was decided, so that serving it needs none of the settings."""
    if not isinstance(artifact := model.artifact, OpenVinoArtifact):
        raise StartupError(f"{spec.location} holds no PyTorch module; optimize the original model")
    facts, info = artifact.facts, model.info
    # Scores that nobody stated stay open, as they depend on the output that is served.
    scores = spec.overrides.values.get("scores", facts.scores)
    problem = "" if info.recipe else facts.recipe_problem
    facts = replace(facts, **info.traits(), task=info.task, recipe_problem=problem)
    facts = replace(facts, scores=scores, has_unknown_levels=False)
    return replace(artifact.conversion, facts=facts)


def _risk_in(conversion: Conversion) -> str | None:
    """Why the folder might answer wrongly although its trials did not."""
    if not conversion.facts.observed.is_checked:
        return "ONNX Runtime can't run it, so nothing has checked its answers"
    for spec in conversion.inputs:
        if spec.dtype in ("INT64", "UINT64", "UINT32"):
            return f"{spec.name} is {spec.dtype}, and OpenVINO computes in signed 32-bit integers"
    return None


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


def _check_output(output: Path) -> None:
    try:
        if not output.exists() or not any(output.iterdir()):
            return
    except OSError as error:
        raise StartupError(f"can't write to {output}: {first_line(error)}") from None
    manifest = output / folder.MANIFEST
    if not (manifest.is_file() and {"version", "crc32"} <= read_json(manifest).keys()):
        raise StartupError(f"{output} is not empty, and pixrelay optimize did not write it")


def _write(conversion: Conversion, name: str, output: Path) -> None:
    # File by file: the folder may be a mount, and a server may have the old weights mapped.
    try:
        output.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output, prefix=".partial-") as draft:
            folder.write(conversion, name, Path(draft))
            for file in folder.FILES:
                Path(draft, file).replace(output / file)
    except (OSError, RuntimeError) as error:
        raise StartupError(f"can't write to {output}: {first_line(error)}") from None
