"""From a model spec to a warm engine. torch is imported only when no conversion can be served."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from pixrelay.errors import StartupError, first_line
from pixrelay.model.config import describe
from pixrelay.model.info import ModelInfo
from pixrelay.process.optional import how_to_install
from pixrelay.settings import ModelSettings
from pixrelay.tensors import Tensors
from pixrelay_predictor.batch_shapes import TimedRows
from pixrelay_predictor.conversion import cache, folder
from pixrelay_predictor.conversion.apart import in_own_process
from pixrelay_predictor.conversion.folder import Conversion
from pixrelay_predictor.conversion.onnx_file import read_onnx
from pixrelay_predictor.digests import digest_of
from pixrelay_predictor.engines import Engine
from pixrelay_predictor.engines.devices import choose_device
from pixrelay_predictor.engines.openvino_engine import OpenVinoEngine
from pixrelay_predictor.engines.timing import speed_up
from pixrelay_predictor.formats import model_files
from pixrelay_predictor.outputs import complete, hold_to, own_names
from pixrelay_predictor.probing import among_others, attempt
from pixrelay_predictor.scores import with_scores
from pixrelay_predictor.sources import Kind, ModelSource

if TYPE_CHECKING:
    from pixrelay_predictor.eager import Eager

log = logging.getLogger(__name__)

_MOST_WARMED_ROWS = 32


@dataclass(frozen=True)
class LoadedModel:
    info: ModelInfo
    engine: Engine
    lane_warm_up: Callable[[], Iterable[Tensors]] = tuple  # for each lane to run, in its own thread


def load_model(source: ModelSource, settings: ModelSettings) -> LoadedModel:
    """Blocks until the model is warm."""
    with explained(source):
        model = _load(source, settings)
        return replace(model, info=replace(model.info, digest=digest_of(source)))


def _load(source: ModelSource, settings: ModelSettings) -> LoadedModel:
    if source.kind is Kind.OPTIMIZED:
        return _load_optimized(source, settings)
    if source.kind is Kind.ONNX:
        _check_openvino_is_allowed(source, settings, "an ONNX file")
        conversion, engine = read_onnx(source, settings)
        return _on_openvino(conversion, settings, "an ONNX file", engine)
    if source.kind is Kind.ARCHIVE:
        from pixrelay_predictor.torchserve.loader import load_archive

        return LoadedModel(*load_archive(source, settings))
    return _load_module(source, settings)


@contextmanager
def explained(source: ModelSource) -> Iterator[None]:
    """Turns any failure into one line that names the model and the cause."""
    try:
        yield
    except Exception as error:
        log.debug("loading %s failed", source.spec, exc_info=True)
        cause = str(error) if isinstance(error, StartupError) else first_line(error)
        raise StartupError(f"can't load {source.name}: {how_to_install(error) or cause}") from error


def _check_openvino_is_allowed(source: ModelSource, settings: ModelSettings, what: str) -> None:
    if settings.engine == "torch" or settings.device.lower() not in ("auto", "cpu"):
        raise StartupError(f"{source.spec} is {what}: it runs on OpenVINO, on the CPU")


def _load_optimized(source: ModelSource, settings: ModelSettings) -> LoadedModel:
    _check_openvino_is_allowed(source, settings, "an optimized folder")
    conversion = _named(folder.read(Path(source.spec)), source)
    inputs = describe(conversion.stated, settings).inputs
    if not conversion.takes(inputs):
        made, asked = (", ".join(map(str, specs)) for specs in (conversion.inputs, inputs))
        raise StartupError(
            f"{source.spec} was made for exactly {made}, and --config asks for {asked}; "
            "give that file to pixrelay optimize"
        )
    said = dict.fromkeys(("recipe", "task", "scores", "labels"), "the optimized folder")
    stated = conversion.stated.noting(**said)
    return _on_openvino(replace(conversion, stated=stated), settings, "an optimized folder")


def _load_module(source: ModelSource, settings: ModelSettings) -> LoadedModel:
    device = choose_device(settings)
    if device != "cpu" or settings.engine == "torch":
        reason = "--engine" if device == "cpu" else "there is a GPU"
        return _on_torch(_eager(source, settings, device), settings, reason)

    passed = "--engine" if settings.engine == "openvino" else "its answers agree with torch's"
    files = model_files(source)
    entry = cache.entry_for(source, files or [], settings)  # without files, it is never reused
    if files is not None and (cached := cache.fetch(entry)):
        cached = _named(cached, source)
        if cached.takes(describe(cached.stated, settings).inputs):
            log.info("%s: using the conversion in %s", source.name, entry)
            return _on_openvino(cached, settings, passed)

    if source.joins_others:
        if refusal := in_own_process(partial(_convert_into, entry, source, settings), entry.parent):
            return _unconverted(_eager(source, settings, device), settings, refusal)
        return _on_openvino(folder.read(entry), settings, passed)

    eager = _eager(source, settings, device)
    if isinstance(converted := _converted(eager, settings), str):
        return _unconverted(eager, settings, converted)
    conversion, engine = converted
    if files is not None and (problem := cache.store(conversion, entry)):
        log.warning("%s", problem)
    return _on_openvino(conversion, settings, passed, engine)


def _eager(source: ModelSource, settings: ModelSettings, device: str) -> "Eager":
    from pixrelay_predictor.eager import load_eager

    eager = load_eager(source, settings, device)
    if not eager.behaviour.batches:
        log.info("%s: its rows are not independent, so requests are not batched", source.name)
    return eager


def _converted(eager: "Eager", settings: ModelSettings) -> tuple[Conversion, OpenVinoEngine] | str:
    """Or why the model stays on torch."""
    from pixrelay_predictor.conversion.capture import NotConvertibleError
    from pixrelay_predictor.conversion.convert import convert

    # Before the conversion, which takes seconds: the reference shows a broken contract best.
    info = complete(eager.model.stated, eager.behaviour.outputs, settings)
    hold_to(info, eager.engine(), [trial.outputs for trial in eager.behaviour.trials])
    try:
        return convert(eager, asked=(asked := settings.engine == "openvino"))
    except NotConvertibleError as reason:
        if asked:
            raise StartupError(
                f"OpenVINO can't serve it, as {reason}; use --engine torch"
            ) from None
        return str(reason)


def _unconverted(eager: "Eager", settings: ModelSettings, reason: str) -> LoadedModel:
    log.warning("%s runs on torch, not OpenVINO, as %s", eager.info.name, reason)
    return _on_torch(eager, settings, f"OpenVINO can't serve it, as {reason}")


def _convert_into(entry: Path, source: ModelSource, settings: ModelSettings) -> str | None:
    """Returns why the model stays on torch, if it does."""
    if isinstance(converted := _converted(_eager(source, settings, "cpu"), settings), str):
        return converted
    if problem := cache.store(converted[0], entry):
        raise StartupError(problem)
    return None


def _most_rows(info: ModelInfo, settings: ModelSettings, device: str) -> int:
    """Large photos of their own sizes gain nothing from a batch on a CPU, and wait for it."""
    return 1 if info.recipe and info.recipe.varies and device == "cpu" else settings.max_batch_size


def _named(conversion: Conversion, source: ModelSource) -> Conversion:
    return replace(conversion, stated=replace(conversion.stated, name=source.name))


def _time_precision(
    info: ModelInfo, precision: str, engine: Engine, in_fp32: Engine, inputs: Tensors
) -> None:
    """Processors that list the same instructions gain 40% or lose half."""
    if (gain := speed_up(engine, in_fp32, [inputs])) > 1:
        log.info("%s: %s runs at %.2fx the speed of FP32 here", info.name, precision, gain)
    else:
        slower = "%s: %s is slower here, at %.2fx the speed of FP32; leave --precision out"
        log.warning(slower, info.name, precision, gain)


def _on_openvino(
    conversion: Conversion,
    settings: ModelSettings,
    reason: str,
    in_fp32: OpenVinoEngine | None = None,
) -> LoadedModel:
    info = complete(conversion.stated, conversion.outputs, settings)
    served = own_names(info, [spec.name for spec in conversion.outputs]).values()
    if (smaller := conversion.giving_only(served)) is not conversion:
        conversion, in_fp32 = smaller, None
    precision = settings.precision
    compiled = in_fp32 if in_fp32 and precision == "FP32" else conversion.compile(precision)
    warm_up = attempt(compiled, conversion.sample())
    batches = conversion.batches and all(spec.shape[0] == -1 for spec in info.inputs)
    rows = (
        min(_most_rows(info, settings, "cpu"), conversion.max_rows or sys.maxsize) if batches else 0
    )
    has_a_choice = rows > 1 and conversion.fixed_rows == 1
    timed = TimedRows(compiled, conversion, precision) if has_a_choice else None
    engine = hold_to(info, timed or conversion.for_any_rows(compiled), [warm_up.outputs])
    info = with_scores(info, engine, warm_up, conversion.is_squashed)
    if not compiled.has_its_precision:
        log.warning("this processor has no %s arithmetic, so OpenVINO uses FP32", precision)
    if precision != "FP32":
        _time_precision(info, precision, compiled, in_fp32 or conversion.compile(), warm_up.inputs)
    compiled.tune(warm_up.inputs, timed.choose if timed else None)
    platform = "openvino_int8" if conversion.quantization else "openvino"
    info = replace(info, platform=platform, max_batch_size=rows)
    return LoadedModel(info.noting(engine=reason, device="cpu"), engine)


def _on_torch(eager: "Eager", settings: ModelSettings, reason: str) -> LoadedModel:
    from pixrelay_predictor.eager import use_channels_last
    from pixrelay_predictor.watching.endings import squashed_outputs

    behaviour = eager.behaviour
    info = complete(eager.model.stated, behaviour.outputs, settings)
    use_channels_last(eager)
    engine = eager.engine(settings.precision)
    warm_up = attempt(engine, behaviour.trials[0].inputs)
    if settings.precision != "FP32" and eager.device == "cpu":
        _time_precision(info, settings.precision, engine, eager.engine(), warm_up.inputs)
    engine = hold_to(info, engine, [trial.outputs for trial in (warm_up, *behaviour.trials)])

    def is_squashed(name: str) -> bool:
        return name in squashed_outputs(eager.model.module, eager.arguments())

    info = with_scores(info, engine, warm_up, is_squashed)
    rows = min(_most_rows(info, settings, eager.device), behaviour.max_rows or sys.maxsize)
    info = replace(info, platform="torch", max_batch_size=rows if behaviour.batches else 0)
    info = info.noting(engine=reason, device=eager.device)
    if eager.device == "cpu":
        return LoadedModel(info, engine)

    def every_batch_size() -> Iterator[Tensors]:
        """cuDNN makes a plan for each shape, in each thread."""
        yield warm_up.inputs
        for size in range(2, min(info.max_batch_size, _MOST_WARMED_ROWS) + 1):
            yield among_others(warm_up.inputs, size)

    return LoadedModel(info, engine, every_batch_size)
