"""`pixrelay optimize`: converts a model once, into a folder that serves without torch."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from pixrelay.errors import StartupError
from pixrelay.settings import ModelSettings
from pixrelay_predictor.artifact import LoadedModel
from pixrelay_predictor.loading import load
from pixrelay_predictor.loading.specs import model_specs
from pixrelay_predictor.loading.version_specs import spec_of_version
from pixrelay_predictor.openvino.artifact import OpenVinoArtifact
from pixrelay_predictor.openvino.batch_shapes import best_rows
from pixrelay_predictor.openvino.conversion import Conversion
from pixrelay_predictor.openvino.detector import DetectorArtifact
from pixrelay_predictor.openvino.tuning import Tuning, has_bf16, processor
from pixrelay_predictor.optimize.judge import Judge
from pixrelay_predictor.optimize.output import check_output, write_output
from pixrelay_predictor.optimize.photos import Album
from pixrelay_predictor.optimize.progress import say
from pixrelay_predictor.optimize.search import Search
from pixrelay_predictor.optimize.sizes import smaller_sizes
from pixrelay_predictor.spec import ModelSpec
from pixrelay_predictor.storage.urls import with_downloads


def optimize(
    settings: ModelSettings,
    output: Path,
    calibration: str | None,
    min_agreement: float,
    *,
    only_int8: bool = False,
) -> None:
    """With `calibration`, a folder or bucket of photos, it searches for the fastest build."""
    check_output(output)
    album = Album(calibration) if calibration else None
    with ExitStack() as downloads:
        spec = _spec(with_downloads(settings, downloads))
        say(f"Loading {spec.name}")
        model = load(spec)
        conversion = _with_settings(model, spec)
        if settings.engine != "openvino" and (risk := _risk_in(conversion)):
            raise StartupError(
                f"{risk}. Serve {spec.location} itself, or accept that with --engine openvino"
            )
        info, sample = model.info, model.sample or conversion.sample()
        del model  # and its engine
        judge = None
        if album:
            judge = Judge(conversion, info, album)
            conversion = Search(judge, min_agreement, only_int8=only_int8).fastest_build()
            if conversion.texts and has_bf16():
                texts, verdict = conversion.texts.fastest()
                conversion = replace(conversion, texts=texts)
                print(verdict)
        elif not conversion.quantization:  # an INT8 folder keeps its original tuning
            precision = conversion.tuning.precision if has_bf16() else "FP32"
            conversion = replace(conversion, tuning=Tuning(precision, processor=processor()))
        if conversion.fixed_rows == 1 and not conversion.tuning.rows:
            tuning = replace(conversion.tuning, rows=best_rows(conversion, sample))
            conversion = replace(conversion, tuning=tuning)
        write_output(conversion, spec.name, output)
        parts = filter(None, (conversion.quantization, conversion.tuning.precision))
        print(f"Wrote {spec.name} in {' and '.join(parts)}. Serve it with:")
        print(f"  pixrelay serve --model {output}", flush=True)
        if info.tiling:
            print("The folder doesn't hold tile or overlap, so keep those in a config file.")
        if judge:
            for line in smaller_sizes(judge, conversion, spec):
                print(line, flush=True)


def _spec(settings: ModelSettings) -> ModelSpec:
    """A repository's version is loaded with its config files, as `serve` loads it."""
    is_one = len(settings.model) == 1
    if spec := spec_of_version(Path(settings.model[0]), settings) if is_one else None:
        # The repository's config goes on applying its reshapes to the folder.
        spec = replace(spec, name=settings.model_name or spec.name, version=None, reshapes=())
    else:
        spec, *others = model_specs(settings)
        if others:
            raise StartupError("optimize takes one --model at a time")
    return replace(spec, run=replace(spec.run, engine="openvino", cache_dir=None))


def _with_settings(model: LoadedModel, spec: ModelSpec) -> Conversion:
    """Puts the resolved settings into the conversion, so that serving the folder needs no flags."""
    if isinstance(model.artifact, DetectorArtifact):
        raise StartupError(
            "a torchvision detector chooses its boxes in torch, so no folder can hold it; serve it "
            "as it is, and its backbone and heads run on OpenVINO"
        )
    if not isinstance(artifact := model.artifact, OpenVinoArtifact):
        raise StartupError(f"{spec.location} holds no PyTorch module; optimize the original model")
    facts, info = artifact.facts, model.info
    # Unless they were stated, leave the scores unset, as they depend on which output is served.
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
