"""What the transformer knows of a predictor's model, from its metadata and the user's settings."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from pixrelay.client.connection import Connection, reading_reply
from pixrelay.errors import NotFoundError, StartupError, UnavailableError, first_line
from pixrelay.model.config_file import hook_for, sections_for
from pixrelay.model.contract import TensorSpec
from pixrelay.model.facts import Facts
from pixrelay.model.info import ModelInfo, published_fingerprint
from pixrelay.model.overrides import Overrides, read_overrides
from pixrelay.protocol.headers import Headers
from pixrelay.resolver import overridden, with_defaults, with_tiling
from pixrelay.resolver.decisions import scores_of
from pixrelay.resolver.doubted_levels import with_doubted_levels
from pixrelay.resolver.pipelines import with_sections
from pixrelay.resolver.recipes import default_recipe, layouts_recipe
from pixrelay.serving.pixels import PIXELS
from pixrelay.settings import TransformerSettings
from pixrelay.tasks import task_of
from pixrelay.tensors import FLOATS

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Description:
    metadata: dict[str, Any]  # as the predictor sent it
    fingerprint: str | None  # None: the predictor is not pixrelay
    info: ModelInfo  # with our overrides applied
    remote_name: str
    asked_version: str  # empty: the version with the largest traffic share
    remote_outputs: tuple[TensorSpec, ...]
    reads_payloads: bool
    makes_masks: bool
    image_input: TensorSpec  # the form in which images cross the hop

    def matches(self, other: "Description") -> bool:
        """Whether work prepared for this model is right for the other."""
        if self.fingerprint:
            return self.fingerprint == other.fingerprint
        return self is other or self.metadata == other.metadata


async def describe_model(
    connection: Connection,
    name: str,
    version: str,
    headers: Headers,
    settings: TransformerSettings,
    known: Description | None,
) -> Description:
    """Fetches a model's description. `known` is an earlier one, of any version."""
    remote_name = known.remote_name if known else name
    try:
        metadata = await connection.metadata(remote_name, version, headers)
    except NotFoundError:
        if version or name != settings.model_name:
            raise
        # KServe's controller passes the service's name to the transformer only, so the predictor
        # may know its one model by another name.
        names = await connection.names(headers)
        if names is None and settings.predictor_protocol == "v1":
            metadata = {"name": name}  # :predict may be its only route, so trust --model-name
        elif names and len(names) == 1:
            remote_name = names[0]
            metadata = await connection.metadata(remote_name, "", headers)
        else:
            raise
    if known and (known.metadata, known.asked_version) == (metadata, version):
        return known
    with reading_reply():
        fingerprint = published_fingerprint(metadata)
        stated = replace(_read(metadata, fingerprint), name=name)
    if not fingerprint and settings.predictor_protocol == "v1":
        stated = replace(stated, outputs=_over_v1(stated.outputs))
    try:
        info = _as_served(stated, settings, is_ours=bool(fingerprint))
    except StartupError as error:
        log.error("%s", error)
        raise UnavailableError(
            "--config, --recipe or --labels does not fit the predictor's model; see the log"
        ) from None
    if stated.recipe and info.recipe != stated.recipe:
        given = "--recipe" if settings.recipe else "--config"
        log.warning("%s: %s overrides the recipe that the predictor publishes", name, given)
    if not info.takes_photos and not info.has_custom_io and default_recipe(info):
        log.info("%s: it takes tensors, and refuses photos until --recipe is given", name)
    if task_of(info).uses_scores and not fingerprint:
        log.info("%s: %s", name, scores_of(info))
    image_input = info.inputs[0] if info.inputs else TensorSpec("FP32", (), name="input-0")
    if info.recipe and (dtype := settings.wire_dtype) not in ("FP32", image_input.dtype):
        obstacle = _against_narrowing(dtype, image_input, info, stated, is_ours=bool(fingerprint))
        if obstacle or not await connection.is_binary(headers):
            log.warning(
                "%s: --wire-dtype %s is ignored, as %s", name, dtype, obstacle or "the hop is JSON"
            )
        else:
            image_input = PIXELS if dtype == "UINT8" else replace(image_input, dtype=dtype)
    has_own_hook = bool(settings.preprocess or hook_for(name, settings))
    return Description(
        metadata,
        fingerprint,
        replace(info, has_custom_io=info.has_custom_io or has_own_hook),
        remote_name,
        version,
        remote_outputs=stated.outputs,
        reads_payloads=stated.has_custom_io,
        makes_masks=task_of(stated).answers_on_predictor(stated)
        and replace(info, recipe=stated.recipe) == stated,
        image_input=image_input,
    )


def _against_narrowing(
    dtype: str, first: TensorSpec, info: ModelInfo, stated: ModelInfo, *, is_ours: bool
) -> str | None:
    # Only our predictor is known to widen floats; others get what their metadata asks for.
    if first.dtype not in FLOATS or (info.inputs and not is_ours):
        return f"the predictor takes only {first.dtype}"
    if dtype == "FP16":
        return None
    if not is_ours:
        return "only a pixrelay predictor normalises pixels"
    if stated.has_custom_io:
        return "the predictor has a hook"
    if (info.recipe, info.inputs) != (stated.recipe, stated.inputs):
        return (
            "the predictor would normalise by its own recipe, which --config or --recipe overrides"
        )
    return None


def _read(metadata: dict[str, Any], fingerprint: str | None) -> ModelInfo:
    try:
        return ModelInfo.from_metadata(metadata)
    except (ValueError, TypeError, LookupError) as error:
        if fingerprint:
            raise
        log.warning("the predictor's metadata is ignored: %s", first_line(error))
        return ModelInfo("", is_foreign=True)


def _over_v1(outputs: tuple[TensorSpec, ...]) -> tuple[TensorSpec, ...]:
    """Another server's v1 predictions may not match its v2 metadata. Trust one numeric output."""
    return outputs if len(outputs) == 1 and outputs[0].dtype != "BYTES" else ()


def overrides_for(name: str, settings: TransformerSettings) -> Overrides:
    is_only_model = name == settings.model_name  # a pipeline of that name has two more behind it
    return read_overrides(sections_for(name, settings), settings, is_only_model=is_only_model)


def _as_served(stated: ModelInfo, settings: TransformerSettings, *, is_ours: bool) -> ModelInfo:
    if stated.pipeline:
        # We choose its models' versions ourselves, unless the predictor's hook runs it.
        pipeline = stated if stated.has_custom_io else stated.without_members()
        return with_sections(pipeline, sections_for(stated.name, settings))
    overrides = overrides_for(stated.name, settings)
    return with_tiling((_our_model if is_ours else _foreign_model)(stated, overrides), overrides)


def _our_model(stated: ModelInfo, overrides: Overrides) -> ModelInfo:
    """Our own predictor has applied the defaults already."""
    facts = Facts(
        **stated.traits(),
        task=stated.task,
        recipe_problem=stated.recipe_problem,
        has_built_in_labels=stated.has_built_in_labels,
    )
    if stated.shown_recipe and not stated.recipe:  # the model resizes, but its scaling is unknown
        facts = replace(facts, recipe=stated.shown_recipe, has_unknown_levels=True)
    if stated.recipe_problem:  # the predictor may know the pixel scaling, but it publishes none
        facts = with_doubted_levels(facts, overrides, stated.recipe_problem)
    model = overridden(facts, overrides)
    return _served(stated, replace(model, recipe=None) if model.has_unknown_levels else model)


def _foreign_model(stated: ModelInfo, overrides: Overrides) -> ModelInfo:
    """If the server describes no input, use ImageNet's recipe like KServe's sample transformer."""
    facts = Facts(**stated.traits())
    match facts.inputs:
        case [TensorSpec(_, [rows, -1, height, width]) as spec] if width not in {1, 3}:
            # The channel count is dynamic, so assume RGB. This shape is not enforced here.
            facts = replace(facts, inputs=(replace(spec, shape=(rows, 3, height, width)),))
    said = overridden(facts, overrides)
    model = with_defaults(said)
    if stated.inputs and not (said.recipe or layouts_recipe(said)):
        model = replace(model, recipe=None)
    # With no inputs stated, any tensor passes through.
    return _served(stated, model if said.inputs else replace(model, inputs=()))


def _served(stated: ModelInfo, model: Facts) -> ModelInfo:
    task = model.task or "raw"
    return replace(stated, **model.traits(), task=task, recipe_problem=model.recipe_problem)
