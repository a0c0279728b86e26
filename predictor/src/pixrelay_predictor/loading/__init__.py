"""From a spec to a model that is ready to serve. Every command loads its models through `load`."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from pixrelay.errors import StartupError, first_line
from pixrelay.model.info import ModelInfo
from pixrelay.process.optional import how_to_install
from pixrelay.resolver import resolve
from pixrelay_predictor.artifact import Artifact, LoadedModel
from pixrelay_predictor.engines.two_towers import TextSide, TwoTowers
from pixrelay_predictor.formats import format_of
from pixrelay_predictor.loading.digests import digest_of
from pixrelay_predictor.loading.prepare import prepare
from pixrelay_predictor.loading.reshaping import reshaped, reshaped_info
from pixrelay_predictor.loading.subprocess import TooLargeError
from pixrelay_predictor.loading.verify import verified
from pixrelay_predictor.spec import ModelSpec

log = logging.getLogger(__name__)


def load(spec: ModelSpec) -> LoadedModel:
    """Blocks until the model is warm. This module raises StartupError for any failure."""
    model, _ = opened(spec).compiled(is_lean=spec.run.is_lean)
    return model


def describe(spec: ModelSpec) -> ModelInfo:
    """The `info` that `load` would give. A graph is converted if need be, but not compiled."""
    source = opened(spec)
    with explained(spec):
        info = source.info.noting(device="cpu")
        info = source.artifact.describe(info, replace(spec.run, is_lean=True))
        return reshaped_info(source.identified(info), spec.reshapes)


def opened(spec: ModelSpec, spare: float = math.inf) -> "Opened":
    with explained(spec):
        model_format = format_of(spec.location)
        artifact = prepare(model_format, spec, spare)
        info = resolve(spec.name, artifact.facts, spec.overrides)
        return Opened(spec, artifact, info, digest_of(model_format, spec))


@dataclass(frozen=True)
class Opened:
    """A model that is converted and resolved, and can be compiled."""

    spec: ModelSpec
    artifact: Artifact
    info: ModelInfo
    digest: str
    was_compiled: bool = False
    texts: TextSide | None = None  # every engine shares it

    def compiled(self, *, is_lean: bool) -> tuple[LoadedModel, "Opened"]:
        """Compiles the model. Also returns the `Opened` to use for any later compilation."""
        spec = self.spec
        run = replace(spec.run, is_lean=is_lean, is_repeat=spec.is_reload or self.was_compiled)
        with explained(spec):
            self._check_files()
            model = self.artifact.compile(self.info, run)
            if self.was_compiled or not spec.is_reload or _renames_outputs(model):
                model = verified(model, spec)
            self._check_files()
            info = self.identified(model.info.noting(device=model.device))
            model = reshaped(replace(model, info=info), spec.reshapes)
        texts = self.texts
        if model.info.text_tower and (artifact := self.artifact.texts):
            texts = texts or TextSide(artifact, replace(run, device=model.device))
            engine = TwoTowers(model.engine, texts, model.info.outputs[0].name)
            model = replace(model, engine=engine, text_tower=texts)
        return model, replace(self, artifact=model.artifact, was_compiled=True, texts=texts)

    def identified(self, info: ModelInfo) -> ModelInfo:
        versions = (self.spec.version,) if self.spec.version else info.versions
        return replace(info, digest=self.digest, versions=versions)

    def _check_files(self) -> None:
        """Weights are memory-mapped, so compiling again would pick up any change to their file."""
        if self.was_compiled and digest_of(format_of(self.spec.location), self.spec) != self.digest:
            raise StartupError("its files have changed since it was loaded")


def _renames_outputs(model: LoadedModel) -> bool:
    """`verified` applies the renaming, so such a model needs it even on a reload."""
    own = model.artifact.facts.observed.outputs
    return [spec.name for spec in model.info.outputs or own] != [spec.name for spec in own]


@contextmanager
def explained(spec: ModelSpec) -> Iterator[None]:
    """Turns any failure into one line that names the model and the cause."""
    try:
        yield
    except TooLargeError as error:
        raise TooLargeError(f"can't load {spec.name}: {error}", error.reached) from None
    except Exception as error:
        log.debug("loading %s failed", spec.location, exc_info=True)
        cause = str(error) if isinstance(error, StartupError) else first_line(error)
        raise StartupError(f"can't load {spec.name}: {how_to_install(error) or cause}") from error
