"""What the transformer knows of a predictor's model, from its metadata and the user's settings."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from pixrelay.client.connection import Connection, Headers, reading_reply
from pixrelay.config import describe, overlay
from pixrelay.contract import TensorSpec
from pixrelay.errors import NotFoundError, StartupError, UnavailableError
from pixrelay.model_info import ModelInfo, published_fingerprint
from pixrelay.settings import TransformerSettings
from pixrelay.tensors import FLOATS

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Description:
    metadata: dict[str, Any]  # as the predictor sent it
    fingerprint: str | None  # None: the predictor is not pixrelay
    info: ModelInfo  # as we serve it
    remote_name: str
    remote_outputs: tuple[TensorSpec, ...]
    relays_payloads: bool
    image_input: tuple[str, str]  # name and datatype on the hop

    def matches(self, other: "Description") -> bool:
        """Whether work prepared for this model is right for the other."""
        if self.fingerprint:
            return self.fingerprint == other.fingerprint
        return self is other or self.metadata == other.metadata


async def describe_model(
    connection: Connection,
    name: str,
    headers: Headers,
    settings: TransformerSettings,
    known: Description | None,
) -> Description:
    remote_name = known.remote_name if known else name
    try:
        metadata = await connection.metadata(remote_name, headers)
    except NotFoundError:
        # KServe's controller tells the transformer the service's name, and the predictor nothing.
        names = await connection.names(headers) if settings.model_name else None
        if not names or len(names) > 1:
            raise
        remote_name = names[0]
        metadata = await connection.metadata(remote_name, headers)
    if known and known.metadata == metadata:
        return known
    with reading_reply():
        stated = replace(ModelInfo.from_metadata(metadata), name=name)
    fingerprint = published_fingerprint(metadata)
    try:
        info = overlay(stated, settings) if fingerprint else _foreign(stated, settings)
    except StartupError as error:
        log.error("%s", error)
        raise UnavailableError("--config does not fit the predictor's model; see the log") from None
    if stated.recipe and info.recipe != stated.recipe:
        log.warning("%s: --config overrides the recipe that the predictor publishes", name)
    first = info.inputs[0] if info.inputs else TensorSpec("FP32", (), name="input-0")
    # Only our predictor is known to widen floats; others get what their metadata asks for.
    may_narrow = first.dtype in FLOATS and (fingerprint or not info.inputs)
    narrow = settings.wire_dtype == "FP16" and may_narrow and await connection.is_binary(headers)
    return Description(
        metadata,
        fingerprint,
        replace(info, hooked=info.hooked or bool(settings.preprocess)),
        remote_name,
        # Over v1, someone else's predictions need not be what its v2 metadata says.
        remote_outputs=stated.outputs if fingerprint else (),
        relays_payloads=stated.hooked,
        image_input=(settings.input_name or first.name, "FP16" if narrow else first.dtype),
    )


def _foreign(stated: ModelInfo, settings: TransformerSettings) -> ModelInfo:
    """Images get the default recipe. With no inputs stated, any tensor passes through."""
    info = describe(stated, settings)
    return info if overlay(stated, settings).inputs else replace(info, inputs=())
