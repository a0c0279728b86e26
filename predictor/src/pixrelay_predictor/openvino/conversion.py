"""A conversion is an OpenVINO graph, with all that serving it needs. Nothing here imports torch."""

import mmap
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from importlib import metadata

import openvino as ov

from pixrelay.errors import StartupError
from pixrelay.model.contract import TensorSpec
from pixrelay.model.facts import Facts
from pixrelay.tensors import Tensors
from pixrelay_predictor.analysis.probing import Shapes, attempt, sample
from pixrelay_predictor.analysis.scores import is_squashed_in, with_observed_scores
from pixrelay_predictor.engines import Engine
from pixrelay_predictor.engines.adapters import FixedRows
from pixrelay_predictor.engines.openvino_engine import OpenVinoEngine
from pixrelay_predictor.openvino.class_token import with_class_token_only
from pixrelay_predictor.openvino.text_tower import OpenVinoTexts
from pixrelay_predictor.openvino.tuning import Tuning
from pixrelay_predictor.openvino.winograd import with_winograd

_REWRITES = {"class_token": with_class_token_only, "winograd": with_winograd}


class NotConvertibleError(StartupError):
    """OpenVINO might answer otherwise than the reference does. The message says why."""


@dataclass(frozen=True)
class Conversion:
    graph: ov.Model
    facts: Facts
    inputs: tuple[TensorSpec, ...]  # what the graph was checked on
    sample_shapes: Shapes
    quantization: str | None = None
    made_with: dict[str, str] = field(default_factory=dict)
    weights: mmap.mmap | None = None  # what `graph` points into, when it was read from a folder
    # The graph rewrites that passed the check against the reference. None: not yet checked.
    rewrites: tuple[str, ...] | None = None
    tuning: Tuning = field(default_factory=Tuning)
    texts: OpenVinoTexts | None = None  # the text encoder of a two-tower model

    def engine(self, precision: str = "FP32", *, is_lean: bool = False) -> OpenVinoEngine:
        graph = self.graph
        for name in self._allowed(self.rewrites or (), precision):
            # Winograd's form takes nearly twice the memory, and four times as long to load.
            if not (is_lean and name == "winograd"):
                graph = _REWRITES[name](graph)
        return OpenVinoEngine(graph, self.output_names, precision, self.weights, is_lean=is_lean)

    def possible_rewrites(self) -> tuple[str, ...]:
        names = self._allowed(_REWRITES, "FP32")
        return tuple(name for name in names if _REWRITES[name](self.graph) is not self.graph)

    def _allowed(self, rewrites: Iterable[str], precision: str) -> list[str]:
        # In fewer bits, Winograd's transforms would magnify the rounding too much.
        exact = precision == "FP32" and not self.quantization
        # In an output map, such as a segmentation, one extreme value would spoil its whole tile.
        has_maps = any(len(spec.shape) > 2 for spec in self.facts.observed.outputs)
        allowed = _REWRITES.keys() - (set() if exact and not has_maps else {"winograd"})
        return [name for name in rewrites if name in allowed]

    def inspected(self, engine: OpenVinoEngine) -> "Conversion":
        """Adds the facts that its operations show, for a graph that has no torch module."""
        names, graph = self.output_names, self.graph
        squashed = [name for index, name in enumerate(names) if is_squashed_in(graph, index)]
        facts = with_observed_scores(self.facts, engine, attempt(engine, self.sample()), squashed)
        # An exported NMS loop is unrolled for a fixed batch size, which the trials can't detect.
        is_unrolled = any(op.get_type_name() == "NonMaxSuppression" for op in graph.get_ops())
        return replace(self, facts=facts.observing(max_rows=1) if is_unrolled else facts)

    def takes(self, specs: tuple[TensorSpec, ...]) -> bool:
        """Whether the graph can run everything that `specs` admit."""
        return len(specs) == len(self.inputs) and all(
            spec.enforce_shape
            and (spec.dtype, len(spec.shape)) == (own.dtype, len(own.shape))
            and all(size in (-1, asked) for size, asked in zip(own.shape, spec.shape, strict=True))
            for spec, own in zip(specs, self.inputs, strict=True)
        )

    @property
    def fixed_rows(self) -> int | None:
        rows = self.graph.inputs[0].get_partial_shape()[0] if self.facts.observed.batches else None
        return int(rows.get_length()) if rows is not None and rows.is_static else None

    def for_any_rows(self, engine: OpenVinoEngine) -> Engine:
        return FixedRows(engine, self.fixed_rows) if self.fixed_rows else engine

    def sample(self) -> Tensors:
        """Inputs for one run of the graph itself."""
        return sample(self.inputs, self.sample_shapes)

    @property
    def output_names(self) -> list[str]:
        return [spec.name for spec in self.facts.observed.outputs]

    def with_only_outputs(self, names: Collection[str]) -> "Conversion":
        """Prunes the graph to these outputs. It is left unchanged if it lacks one of them."""
        if not set(names) < set(self.output_names):
            return self
        graph = self.graph.clone()
        for name, result in zip(self.output_names, graph.get_results(), strict=True):
            if name not in names:
                graph.remove_result(result)
        outputs = tuple(spec for spec in self.facts.observed.outputs if spec.name in names)
        facts = self.facts.observing(outputs=outputs)
        return replace(self, graph=graph, facts=facts, rewrites=None)


def installed(packages: Iterable[str]) -> dict[str, str]:
    """The versions of those of `packages` that are installed. None of them is imported."""
    versions: dict[str, str] = {}
    for package in packages:
        for found in metadata.distributions(name=package):
            # A CPU build and a CUDA build of one release give the same graph.
            versions.setdefault(package, found.version.partition("+")[0])
    return versions
