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
from rich.console import Console
from rich.progress import track

from pixrelay.errors import PixrelayError, StartupError, first_line
from pixrelay.imaging.preprocess import Preprocessor, normalise
from pixrelay.imaging.recipe import Recipe
from pixrelay.settings import ServerSettings
from pixrelay.tasks import task_of
from pixrelay.tensors import DTYPES, Array
from pixrelay_predictor.conversion.cache import installed
from pixrelay_predictor.conversion.folder import Conversion

_MOST_TO_CALIBRATE = 300
_MOST_TO_HOLD_OUT = 500
_FEW = 100

# With NNCF loaded, a conversion imports this module, which warns that there is no CUDA.
logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)


@dataclass(frozen=True)
class Report:
    calibrated: int
    held_out: int
    measure: str
    agreement: float
    fp32_seconds: float
    int8_seconds: float

    def __str__(self) -> str:
        caution = f" (few: {2 * _FEW} photos or more give a surer figure)" * (self.held_out < _FEW)
        is_slower = self.int8_seconds >= self.fp32_seconds
        verdict = "\nINT8 is no faster for this model on this processor." if is_slower else ""
        return (
            f"Calibrated on {self.calibrated} photos, and held out {self.held_out}{caution}.\n"
            f"Agreement with FP32: {self.agreement:.3f} ({self.measure})\n"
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
        if conversion.batches and not conversion.fixed_rows:
            self._rows = 1
        self._preprocessor = Preprocessor(ServerSettings.max_pixels)

    def __call__(self, photo: Path) -> Array:
        pixels, _ = self._preprocessor.prepare(photo.read_bytes(), self._recipe)
        image = normalise(pixels, self._recipe)
        if len(self._spec.shape) == 4:
            image = np.stack([image] * self._rows)
        return image.astype(DTYPES[self._spec.dtype], copy=False)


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
    conversion: Conversion, files: Sequence[Path], console: Console
) -> tuple[Conversion, Report]:
    recipe = conversion.stated.recipe
    if recipe is None or len(conversion.inputs) != 1:
        raise StartupError("--int8 calibrates on photos, so it needs a model with one image input")
    read = _Reader(conversion, recipe)
    photos = _usable(files, read, console)
    split = min(_MOST_TO_CALIBRATE, len(photos) // 2)
    operations = {node.get_type_name() for node in conversion.graph.get_ops()}
    has_attention = "ScaledDotProductAttention" in operations or {"MVN", "Softmax"} <= operations
    nncf.set_log_level(logging.ERROR)
    try:
        with redirect_stdout(console.file):  # its progress bars belong with ours
            graph = nncf.quantize(
                conversion.graph.clone(),
                nncf.Dataset(photos[:split], lambda photo: [read(photo)]),
                subset_size=split,
                model_type=nncf.ModelType.TRANSFORMER if has_attention else None,
            )
    except Exception as error:
        raise StartupError(f"NNCF can't quantize the model: {first_line(error)}") from error
    made_with = conversion.made_with | installed(["nncf"])
    quantized = replace(conversion, graph=graph, quantization="INT8", made_with=made_with)
    return quantized, _compare(conversion, quantized, split, photos[split:], read, console)


def _usable(files: Sequence[Path], read: _Reader, console: Console) -> list[Path]:
    """Photos that decode, each once: a copy of a calibration photo is not held out."""
    photos: dict[bytes, Path] = {}
    problems = []
    for file in track(files, "Reading photos", console=console, transient=True):
        try:
            photos.setdefault(hashlib.sha256(read(file).data).digest(), file)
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
    fp32: Conversion,
    int8: Conversion,
    calibrated: int,
    photos: Sequence[Path],
    read: _Reader,
    console: Console,
) -> Report:
    task = task_of(fp32.stated)
    engines = (fp32.compile(), int8.compile())
    scores, seconds = [], []
    for photo in track(photos, "Comparing with FP32", console=console):
        inputs = {fp32.inputs[0].name: read(photo)}
        # In turns, so that whatever else the machine does slows both alike.
        times, outputs = [time.perf_counter()], []
        for engine in engines:
            outputs.append(engine.run(inputs, alone=False))
            times.append(time.perf_counter())
        seconds.append(np.diff(times) / (fp32.fixed_rows or 1))
        scores.append(task.agreement(*outputs))
    fp32_seconds, int8_seconds = np.median(seconds, axis=0)
    agreement = float(np.mean(scores))
    return Report(calibrated, len(photos), task.measure, agreement, fp32_seconds, int8_seconds)
