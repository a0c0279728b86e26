"""Runs candidate builds on the user's photos, and compares their speed and answers with FP32.

Speed is CPU time, with one photo on each core. That is how a busy server runs, and other work on
the machine affects it far less than wall-clock time. FP32 runs each photo only once.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice
from statistics import median
from typing import Any

import numpy as np

from pixrelay.errors import ModelError, StartupError
from pixrelay.evaluation.figures import Figure
from pixrelay.imaging.preprocess import normalise
from pixrelay.model.contract import own_output_names
from pixrelay.model.info import ModelInfo
from pixrelay.protocol.request import Reply
from pixrelay.tasks import task_of
from pixrelay.tensors import DTYPES, Tensors, as_one_row, row_count, rows_between
from pixrelay_predictor.engines import Engine
from pixrelay_predictor.engines.openvino_engine import gist
from pixrelay_predictor.openvino.conversion import Conversion
from pixrelay_predictor.openvino.tuning import Tuning
from pixrelay_predictor.optimize.photos import Album, Photo
from pixrelay_predictor.optimize.progress import say, tracked
from pixrelay_predictor.optimize.spool import Spool

Round = tuple[Photo, ...]

_ROUND = 8  # photos that are run, timed and judged together
# Use as many photos as FP32 runs in this much CPU time, within these two bounds.
_FP32_SECONDS, _FEWEST_PHOTOS, _MOST_PHOTOS = 400, 200, 800


@dataclass(frozen=True)
class Score:
    agreement: Figure
    photos: int
    speed_up: float
    seconds: float  # for a photo


class Judge:
    def __init__(self, fp32: Conversion, info: ModelInfo, album: Album) -> None:
        if info.recipe is None or len(fp32.inputs) != 1:
            raise StartupError(
                "--calibration takes photos, so it needs a model with one image input"
            )
        if fp32.quantization:
            raise StartupError("it is in INT8 already; optimize the original model")
        self.fp32, self.info, self.album = replace(fp32, tuning=Tuning()), info, album
        self.recipe = info.recipe
        self._engine = self._warm(self.fp32)
        self._spool = Spool()  # a raw answer can be larger than its photo
        self._expected: dict[Round, tuple[Callable[[], list[Any]], float]] = {}
        say("Reading photos")
        unread = album.photos(self.recipe)
        photos = [*islice(unread, 2 * _ROUND)]
        if len(photos) < 2:
            raise StartupError(
                "--calibration needs different photos to calibrate on and to hold out, and has "
                f"{len(photos)}; a few hundred are best. {_skipped(album)}".strip()
            )
        _, self.seconds = self._in_fp32(tuple(photos[: len(photos) // 2]))
        wanted = min(max(_FEWEST_PHOTOS, int(_FP32_SECONDS / self.seconds)), _MOST_PHOTOS)
        photos += islice(unread, wanted - len(photos))
        if album.skipped:
            say(_skipped(album))
        self.for_choosing, self.held_out = photos[: len(photos) // 2], photos[len(photos) // 2 :]

    def scores(
        self, build: Conversion, photos: Sequence[Photo], step: str, shown: Sequence[Photo] = ()
    ) -> Iterator[Score]:
        """Yields the running score after each round. `shown` replaces the build's photos.

        Raises ModelError if the build's outputs make no answer, and RuntimeError if it can't run.
        """
        engine, agreement = self._warm(build), task_of(self.info).agreement(self.info)
        count, speed_ups, seconds = 0, [], []
        for own, seen in tracked(
            [*zip(rounds(photos), rounds(shown or photos), strict=True)], step
        ):
            expected, fp32_seconds = self._in_fp32(own)
            answers, build_seconds = self._answers(engine, seen)
            for pair in zip(expected, answers, strict=True):
                agreement.add(*pair)
            count += len(own)
            speed_ups.append(fp32_seconds / build_seconds)
            seconds.append(build_seconds)
            yield Score(agreement.figure(), count, median(speed_ups), median(seconds))

    def outputs(self, photos: Sequence[Photo], engine: Engine | None = None) -> list[Tensors]:
        """The raw outputs for each photo, from FP32 unless another engine is given."""
        return [
            out for each in rounds(photos) for out in self._timed(engine or self._engine, each)[0]
        ]

    def _in_fp32(self, photos: Round) -> tuple[list[Any], float]:
        """Its answers, and its CPU time for a photo."""
        if photos not in self._expected:
            try:
                answers, seconds = self._answers(self._engine, photos)
            except (ModelError, RuntimeError) as error:
                names = ", ".join(photo.entry.path for photo in photos)
                raise StartupError(f"in FP32, {gist(error)}, for one of {names}") from None
            self._expected[photos] = self._spool.keep(answers), seconds
        read, seconds = self._expected[photos]
        return read(), seconds

    def _answers(self, engine: Engine, photos: Round) -> tuple[list[Any], float]:
        outputs, seconds = self._timed(engine, photos)
        kind = task_of(self.info)
        task = kind({name: str(value) for name, value in kind.agreement(self.info).options.items()})
        replies = map(self._reply, outputs, photos)
        return [task.answers(reply)[0] for reply in replies], seconds

    def _timed(self, engine: Engine, photos: Round) -> tuple[list[Tensors], float]:
        inputs = [self._inputs(photo) for photo in photos]
        started = time.process_time()
        outputs = _on_every_core(engine, inputs)
        return outputs, (time.process_time() - started) / len(photos) / (self.fp32.fixed_rows or 1)

    def _warm(self, build: Conversion) -> Engine:
        engine = build.engine(build.tuning.precision)
        _on_every_core(engine, [build.sample()] * min(engine.lanes, _ROUND))
        return engine

    @property
    def _copies(self) -> int | None:
        """How many copies of a photo fill the graph's batch. None if it has no batch dimension."""
        if len(self.fp32.inputs[0].shape) != 4:
            return None
        if self.fp32.facts.observed.batches:
            return self.fp32.fixed_rows or 1
        return self.fp32.sample_shapes[0][0]

    def _inputs(self, photo: Photo) -> Tensors:
        image, spec = normalise(photo.pixels(), self.recipe), self.fp32.inputs[0]
        if self._copies:
            image = np.stack([image] * self._copies)
        return {spec.name: image.astype(DTYPES[spec.dtype], copy=False)}

    def _reply(self, outputs: Tensors, photo: Photo) -> Reply:
        """The reply that a server would give, from the first of the photo's copies."""
        names = own_output_names(self.info.outputs, [*outputs])
        served = {name: outputs[own] for name, own in names.items()}
        has_copies = self._copies and row_count(served) == self._copies
        first = rows_between(served, 0, 1) if has_copies else as_one_row(served)
        return Reply(self.info, first, placements={0: photo.placement})


def rounds(photos: Sequence[Photo]) -> Iterator[Round]:
    return (tuple(photos[start : start + _ROUND]) for start in range(0, len(photos), _ROUND))


def _skipped(album: Album) -> str:
    files = album.skipped
    return f"Skipped {len(files)} files, such as {files[0]}" if files else ""


def _on_every_core(engine: Engine, inputs: Sequence[Tensors]) -> list[Tensors]:
    with ThreadPoolExecutor(engine.lanes) as lanes:
        return list(lanes.map(lambda each: engine.run(each, alone=False), inputs))
