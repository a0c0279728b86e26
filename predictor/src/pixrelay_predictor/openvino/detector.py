"""Serves a torchvision detector with its backbone and heads on OpenVINO, and the rest on torch.

Its conversion holds the parts side by side in one graph, so that it is cached like any other.
"""

import json
import math
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import openvino as ov

from pixrelay.model.info import ModelInfo
from pixrelay.process import cgroups
from pixrelay.tensors import Tensors
from pixrelay_predictor.analysis.photos import SAMPLE_PHOTO, with_photo
from pixrelay_predictor.analysis.precision import check_precision
from pixrelay_predictor.artifact import Artifact, LoadedModel, batch_limit
from pixrelay_predictor.engines import Engine
from pixrelay_predictor.engines.openvino_engine import OpenVinoEngine, core
from pixrelay_predictor.engines.timing import log_precision_gain
from pixrelay_predictor.openvino.conversion import Conversion, NotConvertibleError
from pixrelay_predictor.openvino.feature_maps import TO_LAST, channels_last
from pixrelay_predictor.openvino.folder import GRAPH
from pixrelay_predictor.spec import RunOptions

if TYPE_CHECKING:
    from pixrelay_predictor.pytorch import TorchModel

_PARTS = "detector_parts"  # the key in the graph's runtime information
# OpenVINO keeps activations for each copy of a graph. At the most extreme aspect ratio, Faster
# R-CNN's take about this many bytes for each element of the sample image.
_BYTES_A_VALUE = 480
_OTHER_BYTES = 1 << 30  # torch, the weights and the requests


@dataclass(frozen=True)
class Part:
    path: str  # in the detector
    graph: ov.Model
    nesting: Any  # of its result
    sample_shapes: Sequence[Sequence[int]]

    def engine(
        self, conversion: Conversion, precision: str = "FP32", most_copies: int | None = None
    ) -> OpenVinoEngine:
        names = [str(index) for index in range(len(self.graph.outputs))]
        # In fewer bits, Winograd's transforms would magnify the rounding too much.
        graph = channels_last(self.graph, self.sample_shapes, winograd=precision == "FP32")
        return OpenVinoEngine(graph, names, precision, conversion.weights, most_copies=most_copies)

    def sample(self) -> Tensors:
        """Inputs for its engine."""
        shapes = ([shape[axis] for axis in TO_LAST] for shape in self.sample_shapes)
        return {str(index): np.zeros(shape, np.float32) for index, shape in enumerate(shapes)}


def side_by_side(parts: Sequence[Part]) -> ov.Model:
    results = [result for part in parts for result in part.graph.get_results()]
    graph = ov.Model(results, [each for part in parts for each in part.graph.get_parameters()])
    about = [(p.path, len(p.graph.outputs), p.nesting, p.sample_shapes) for p in parts]
    graph.set_rt_info(json.dumps(about), _PARTS)
    return graph


def has_parts(graph: ov.Model) -> bool:
    return bool(graph.has_rt_info(_PARTS))


def activations_in(entry: Path) -> int:
    """The bytes for one photo, if a cache entry holds a detector's parts, and otherwise 0."""
    with suppress(OSError, RuntimeError):  # the load replaces a damaged entry
        if _PARTS.encode() in (entry / GRAPH).read_bytes():
            return _activations(parts_in(core().read_model(entry / GRAPH)))
    return 0


def _activations(parts: Iterable[Part]) -> int:
    (images,) = next(part.sample_shapes for part in parts if part.path == "backbone")
    return math.prod(images) * _BYTES_A_VALUE


def parts_in(graph: ov.Model) -> Iterator[Part]:
    results, parameters = iter(graph.get_results()), iter(graph.get_parameters())
    for path, outputs, nesting, shapes in json.loads(graph.get_rt_info(_PARTS).astype(str)):
        own = ov.Model([*islice(results, outputs)], [*islice(parameters, len(shapes))])
        yield Part(path, own, nesting, shapes)


class DetectorArtifact(Artifact):
    def __init__(
        self,
        conversion: Conversion,
        load: Callable[[], "TorchModel"],
        spare: float,
        *,
        is_only_model: bool,
    ) -> None:
        """`load` gives a new module at each call, whose parts can then be replaced.

        Raises NotConvertibleError if one photo's activations need more than `spare` bytes.
        """
        self.facts, self._conversion, self._load = conversion.facts, conversion, load
        self._parts = [*parts_in(conversion.graph)]
        spare = min(spare, (cgroups.memory_limit() or sys.maxsize) - _OTHER_BYTES)
        if (photos := int(spare // _activations(self._parts))) < 1:
            raise NotConvertibleError("it would need more memory there than is free")
        # A detector can't shrink later, so it leaves half for the next model or version.
        self._photos_at_once = photos if is_only_model else photos // 2

    def describe(self, info: ModelInfo, run: RunOptions) -> ModelInfo:
        rows = batch_limit(info, self.facts.observed, run, "cpu")
        return replace(info, platform="openvino", max_batch_size=rows)

    def compile(self, info: ModelInfo, run: RunOptions) -> LoadedModel:
        info = self.describe(info, run)
        copies = max(1, self._photos_at_once // (info.max_batch_size or 1))
        engine, of_parts = self._engines(run.precision, copies)
        sample = with_photo(self._conversion.sample(), SAMPLE_PHOTO.read_bytes(), info.recipe)
        if run.is_repeat:
            # torchvision infers its feature maps' scales from the first photo, and keeps them. A
            # reload skips the usual check, so warm up here: a thin first photo would spoil every
            # later answer.
            engine.run(sample, alone=False)
        elif run.precision != "FP32":
            in_fp32, _ = self._engines("FP32", 1)
            check_precision(info.name, run.precision, engine, in_fp32, sample)
            log_precision_gain(info.name, run.precision, engine, in_fp32, sample)

        def tune() -> None:
            for part, its_engine in zip(self._parts, of_parts, strict=True):
                if tuning := its_engine.tune(part.sample()):
                    tuning.join()

        def start_tuning() -> threading.Thread:
            (thread := threading.Thread(target=tune, name="tune", daemon=False)).start()
            return thread

        return LoadedModel(info, engine, self, sample, start_tuning=start_tuning)

    def _engines(self, precision: str, most_copies: int) -> tuple[Engine, list[OpenVinoEngine]]:
        """The detector's engine, and those of its parts. Boxes are always computed in FP32."""
        from pixrelay_predictor.engines.torch_engine import TorchEngine
        from pixrelay_predictor.pytorch.detector_parts import (
            OnEngine,
            faster_pooling,
            replace_parts,
        )
        from pixrelay_predictor.pytorch.detectors import detector_in

        module = self._load().module
        engines = [part.engine(self._conversion, precision, most_copies) for part in self._parts]
        pairs = zip(self._parts, engines, strict=True)
        on_engines = {part.path: OnEngine(engine, part.nesting) for part, engine in pairs}
        replace_parts(detector := detector_in(module), {**on_engines, **faster_pooling(detector)})
        whole = TorchEngine(module)
        whole.lanes = engines[0].lanes
        return whole, engines
