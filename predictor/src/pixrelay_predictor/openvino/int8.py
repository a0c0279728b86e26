"""INT8 through NNCF: calibrated on some of the user's photos, and judged on the others."""

import hashlib
import logging
import random
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path

import nncf
import numpy as np
import openvino as ov
from rich.console import Console
from rich.progress import track

from pixrelay.errors import ModelError, PixrelayError, StartupError, first_line
from pixrelay.evaluation.figures import Figure
from pixrelay.imaging.geometry import Placement
from pixrelay.imaging.preprocess import Preprocessor, normalise
from pixrelay.imaging.recipe import Recipe
from pixrelay.model.contract import own_output_names
from pixrelay.model.info import ModelInfo
from pixrelay.protocol.request import Reply
from pixrelay.settings import ServerSettings
from pixrelay.tasks import task_of
from pixrelay.tensors import DTYPES, Array, Tensors, as_one_row, row_count, rows_between
from pixrelay_predictor.openvino.conversion import Conversion, installed

_MOST_TO_CALIBRATE = 300
_MOST_TO_HOLD_OUT = 500
_WITH_WEIGHTS = {"Convolution", "GroupConvolution", "ConvolutionBackpropData", "MatMul"}

# With NNCF loaded, a conversion imports this module, which warns that there is no CUDA.
logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)


@dataclass(frozen=True)
class Report:
    calibrated: int
    held_out: int
    agreement: Figure
    fp32_seconds: float
    int8_seconds: float

    def __str__(self) -> str:
        is_slower = self.int8_seconds >= self.fp32_seconds
        verdict = "\nINT8 is no faster for this model on this processor." if is_slower else ""
        return (
            f"Calibrated on {self.calibrated} photos, and held out {self.held_out}.\n"
            f"Agreement with FP32: {self.agreement}\n"
            f"Speed-up: {self.fp32_seconds / self.int8_seconds:.2f}x (a photo on one core: "
            f"{self.fp32_seconds * 1e3:.1f} ms in FP32, {self.int8_seconds * 1e3:.1f} ms in INT8)"
            f"{verdict}"
        )


class _Reader:
    """Photos are decoded each time they are needed: hundreds of tensors would fill memory."""

    def __init__(self, conversion: Conversion, recipe: Recipe) -> None:
        self._recipe = recipe
        self._spec = conversion.inputs[0]
        self._rows = conversion.fixed_rows or conversion.sample_shapes[0][0]
        if conversion.facts.observed.batches and not conversion.fixed_rows:
            self._rows = 1
        self._preprocessor = Preprocessor(ServerSettings.max_pixels)

    def __call__(self, photo: Path) -> tuple[Array, Placement]:
        pixels, placement = self._preprocessor.prepare(photo.read_bytes(), self._recipe)
        image = normalise(pixels, self._recipe)
        if len(self._spec.shape) == 4:
            image = np.stack([image] * self._rows)
        return image.astype(DTYPES[self._spec.dtype], copy=False), placement


def find_photos(folder: Path) -> list[Path]:
    """Every file below `folder`, shuffled, because such folders are often sorted by class."""
    files = sorted(
        path
        for path in folder.rglob("*")
        if path.is_file() and not any(p.startswith(".") for p in path.relative_to(folder).parts)
    )
    if not files:
        raise StartupError(f"--calibration {folder} holds no photos")
    random.Random(0).shuffle(files)
    return files


def quantize(
    conversion: Conversion, info: ModelInfo, files: Sequence[Path], console: Console
) -> tuple[Conversion, Report]:
    recipe = info.recipe
    if recipe is None or len(conversion.inputs) != 1:
        raise StartupError("--int8 calibrates on photos, so it needs a model with one image input")
    if conversion.quantization:
        raise StartupError("it is in INT8 already; optimize the original model")
    read = _Reader(conversion, recipe)
    photos = _usable(files, read, console)
    split = min(_MOST_TO_CALIBRATE, len(photos) // 2)
    operations = {node.get_type_name() for node in conversion.graph.get_ops()}
    has_attention = "ScaledDotProductAttention" in operations or {"MVN", "Softmax"} <= operations
    kept = _last_steps(conversion.graph) + (_after_gelu(conversion.graph) if has_attention else [])
    logging.getLogger("nncf").setLevel(logging.ERROR)
    try:
        with redirect_stdout(console.file):  # its progress bars belong with ours
            graph = nncf.quantize(
                conversion.graph.clone(),
                nncf.Dataset(photos[:split], lambda photo: [read(photo)[0]]),
                subset_size=split,
                model_type=nncf.ModelType.TRANSFORMER if has_attention else None,
                ignored_scope=nncf.IgnoredScope(kept, validate=False),
            )
    except Exception as error:
        raise StartupError(f"NNCF can't quantize the model: {first_line(error)}") from error
    made_with = conversion.made_with | installed(["nncf"])
    quantized = replace(conversion, graph=graph, quantization="INT8", made_with=made_with)
    return quantized, _compare(info, conversion, quantized, split, photos[split:], read, console)


def _after_gelu(graph: ov.Model) -> list[str]:
    """In a transformer, a few huge values there leave too few steps for all the others."""
    gelus = (node for node in graph.get_ops() if node.get_type_name() == "Gelu")
    readers = (port.get_node() for gelu in gelus for port in gelu.output(0).get_target_inputs())
    return [node.get_friendly_name() for node in readers if node.get_type_name() == "MatMul"]


def _last_steps(graph: ov.Model) -> list[str]:
    """Those after the last weights. They gain nothing, and YOLO's join pixels with chances."""
    earlier: set[str] = set()
    names = []
    for node in reversed(graph.get_ordered_ops()):
        if node.get_type_name() in _WITH_WEIGHTS or node.get_name() in earlier:
            earlier.update(value.get_node().get_name() for value in node.input_values())
        elif node.get_type_name() not in ("Constant", "Result"):
            names.append(node.get_friendly_name())
    return names


def _usable(files: Sequence[Path], read: _Reader, console: Console) -> list[Path]:
    """Photos that decode, each once: a copy of a calibration photo is not held out."""
    photos: dict[bytes, Path] = {}
    problems = []
    for file in track(files, "Reading photos", console=console, transient=True):
        try:
            photos.setdefault(hashlib.sha256(read(file)[0].data).digest(), file)
        except (PixrelayError, OSError) as error:
            problems.append(f"{file}: {error}")
        if len(photos) == _MOST_TO_CALIBRATE + _MOST_TO_HOLD_OUT:
            break
    if problems:
        console.out(f"Skipped {len(problems)} files, such as {problems[0]}", highlight=False)
    if len(photos) < 2:
        raise StartupError(
            f"--calibration needs different photos to calibrate on and to hold out, and has "
            f"{len(photos)}; a few hundred are best"
        )
    return list(photos.values())


def _compare(
    info: ModelInfo,
    fp32: Conversion,
    int8: Conversion,
    calibrated: int,
    photos: Sequence[Path],
    read: _Reader,
    console: Console,
) -> Report:
    agreement, engines, seconds = task_of(info).agreement(info), (fp32.engine(), int8.engine()), []
    task = task_of(info)({name: str(value) for name, value in agreement.options.items()})
    for photo in track(photos, "Comparing with FP32", console=console):
        image, placement = read(photo)
        # In turns, so that whatever else the machine does slows both alike.
        times, outputs = [time.perf_counter()], []
        for engine in engines:
            outputs.append(engine.run({fp32.inputs[0].name: image}, alone=False))
            times.append(time.perf_counter())
        seconds.append(np.diff(times) / (fp32.fixed_rows or 1))
        try:
            replies = [_reply(info, each, image, placement) for each in outputs]
            agreement.add(*(task.answers(reply)[0] for reply in replies))
        except ModelError as error:
            raise StartupError(f"{photo} can't be answered in both builds: {error}") from None
    fp32_seconds, int8_seconds = np.median(seconds, axis=0)
    return Report(calibrated, len(photos), agreement.figure(), fp32_seconds, int8_seconds)


def _reply(info: ModelInfo, outputs: Tensors, image: Array, placement: Placement) -> Reply:
    """Of the first of the photo's copies, as it would be served."""
    served = {
        name: outputs[own] for name, own in own_output_names(info.outputs, [*outputs]).items()
    }
    has_copies = image.ndim == 4 and row_count(served) == len(image)
    first = rows_between(served, 0, 1) if has_copies else as_one_row(served)
    return Reply(info, first, placements={0: placement})
