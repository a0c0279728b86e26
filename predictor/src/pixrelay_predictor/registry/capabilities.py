"""What a version has, and what a config file gives it, in the terms that the policy compares."""

from pixrelay.model.config_file import ModelKeys
from pixrelay.model.info import ModelInfo
from pixrelay.protocol import handler
from pixrelay.resolver.recipes import default_recipe
from pixrelay_predictor.registry.policy import HOOK, LABELS, OWN_RECIPE, PARTS, RECIPE, Capabilities
from pixrelay_predictor.spec import ModelSpec, PipelineSpec


def capabilities_of(info: ModelInfo, spec: ModelSpec) -> Capabilities:
    """An archive's handler, and a model's own hook, may do the work of a recipe and of labels."""
    said, is_handler = spec.overrides, info.platform == handler.PLATFORM
    is_stated = said.drops_stated_recipe or any(edit.recipe for edit in said.edits)
    # A recipe from `--recipe imagenet` isn't the version's own: its config may yet be uploaded.
    is_filled_in = said.imagenet_origin and not is_stated and info.recipe == default_recipe(info)
    has = {
        RECIPE: info.recipe or spec.hook or is_handler,
        OWN_RECIPE: (info.recipe and not is_filled_in) or spec.hook or is_handler,
        LABELS: info.labels or is_handler,
        HOOK: spec.hook or is_handler,
        f"task: {info.task}": True,
        f"scores: {info.scores or 'softmax'}": True,
    }
    return Capabilities(frozenset(filter(has.get, has)), info.task == "embedding")


def capabilities_of_pipeline(spec: PipelineSpec, second: ModelInfo) -> Capabilities:
    """Its recipes and labels are those of its models, which are checked for themselves."""
    parts = {*PARTS, "task: detection", *([HOOK] if spec.hook else [])}
    return Capabilities(frozenset(parts), second.task == "embedding")


def parts_stated_in(keys: ModelKeys) -> frozenset[str]:
    states = {
        RECIPE: keys.recipe,
        OWN_RECIPE: keys.recipe,
        LABELS: keys.labels,
        HOOK: keys.preprocess,
        f"task: {keys.task}": keys.task,
        f"scores: {keys.scores}": keys.scores,
    }
    return frozenset(filter(states.get, states))
