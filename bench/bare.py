"""The work with no server around it: our preprocessing and our engine, a thread for each core."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict
from statistics import fmean

from bench import load
from bench.duel import Turn
from bench.processes import wait_until_idle
from bench.server import check_class
from bench.workloads import CACHE, Model, Workload
from pixrelay.imaging.preprocess import Preprocessor, normalise
from pixrelay.process import malloc
from pixrelay.settings import PredictorSettings
from pixrelay_predictor.loading import LoadedModel, load_model
from pixrelay_predictor.sources import model_sources


def load_by_default(model: Model) -> LoadedModel:
    settings = PredictorSettings(model=(model.spec,), task=model.task, cache_dir=CACHE)
    return load_model(model_sources(settings)[0], settings)


class Bare:
    def __init__(self, model: Model) -> None:
        malloc.keep_tensors()
        self._model = load_by_default(model)
        limits = PredictorSettings()
        self._preprocessor = Preprocessor(limits.max_pixels)
        wait_until_idle(time.process_time)

    def measure(self, workload: Workload, warm_up: float, seconds: float) -> dict[str, float]:
        photo, alone = workload.photo.read_bytes(), workload.connections == 1
        check_class(self._classify(photo, alone), workload)
        answers: load.Answers = [[] for _ in range(1 if alone else self._model.engine.lanes)]
        stop = threading.Event()

        def work(times: list[float]) -> None:
            while not stop.is_set():
                self._classify(photo, alone)
                times.append(time.monotonic())

        cpu_before = time.process_time()
        with ThreadPoolExecutor(len(answers)) as pool:
            streams = pool.map(work, answers)
            try:
                window = load.watch(lambda: answers, warm_up, seconds)
            finally:
                stop.set()
                list(streams)  # raises what a stream raised
        cpu_ms = 1000 * (time.process_time() - cpu_before) / sum(map(len, answers))
        return {**asdict(window), "cpu_ms": cpu_ms}

    @contextmanager
    def in_turns(self, workload: Workload, seconds: float) -> Iterator[Turn]:
        photo, lanes = workload.photo.read_bytes(), self._model.engine.lanes

        def stream(length: float, timed: list[tuple[int, float]]) -> None:
            count, started = 0, time.monotonic()
            try:
                while time.monotonic() - started < length:
                    self._classify(photo, alone=False)
                    count += 1
            finally:  # also after a failure, or the other streams would wait for ever
                timed.append((count, time.monotonic() - started))
            while len(timed) < lanes:  # or the others would speed up, left to themselves
                self._classify(photo, alone=False)

        def turn(length: float) -> tuple[int, float]:
            """A thread can't be paused, so each finishes its photo and is timed by itself."""
            timed: list[tuple[int, float]] = []
            list(pool.map(stream, [length] * lanes, [timed] * lanes))
            counts, times = zip(*timed, strict=True)
            return sum(counts), fmean(times)

        with ThreadPoolExecutor(lanes) as pool:
            yield turn

    def resume(self) -> None:
        """It has no work in progress between turns."""

    def _classify(self, photo: bytes, alone: bool) -> int:
        info = self._model.info
        assert info.recipe
        batch = normalise(self._preprocessor.prepare(photo, info.recipe).pixels, info.recipe)[None]
        [logits] = self._model.engine.run({info.inputs[0].name: batch}, alone=alone).values()
        return int(logits.argmax())
