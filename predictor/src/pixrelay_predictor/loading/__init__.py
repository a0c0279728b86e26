"""From a spec to a model that is ready to serve. Every command loads its models through `load`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from pixrelay.errors import StartupError, first_line
from pixrelay.process.optional import how_to_install
from pixrelay.resolver import resolve
from pixrelay_predictor.artifact import LoadedModel
from pixrelay_predictor.formats import format_of
from pixrelay_predictor.loading.digests import digest_of
from pixrelay_predictor.loading.prepare import prepare
from pixrelay_predictor.loading.reshaping import reshaped
from pixrelay_predictor.loading.verify import verified
from pixrelay_predictor.spec import ModelSpec

log = logging.getLogger(__name__)


def load(spec: ModelSpec) -> LoadedModel:
    """Blocks until the model is warm. Any failure is a StartupError."""
    with explained(spec):
        model_format = format_of(spec.location)
        artifact = prepare(model_format, spec)
        info = resolve(spec.name, artifact.facts, spec.overrides)
        model = verified(artifact.compile(info, spec.run), spec)
        info = replace(
            model.info.noting(device=model.device),
            digest=digest_of(model_format, spec),
            versions=(spec.version,) if spec.version else model.info.versions,
        )
        return reshaped(replace(model, info=info), spec.reshapes)


@contextmanager
def explained(spec: ModelSpec) -> Iterator[None]:
    """Turns any failure into one line that names the model and the cause."""
    try:
        yield
    except Exception as error:
        log.debug("loading %s failed", spec.location, exc_info=True)
        cause = str(error) if isinstance(error, StartupError) else first_line(error)
        raise StartupError(f"can't load {spec.name}: {how_to_install(error) or cause}") from error
