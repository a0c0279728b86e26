"""timm models, with the recipe and labels of their own configuration."""

import inspect
import re
from dataclasses import replace
from typing import Any

import timm
import torch
from timm.layers.activations import GELU, QuickGELU

from pixrelay.model.facts import Facts
from pixrelay_predictor.analysis.torch_labels import with_proved_labels
from pixrelay_predictor.formats.hub.files import Snapshot
from pixrelay_predictor.formats.hub.timm_config import flattened, labels_of, recipe_of
from pixrelay_predictor.pytorch import TorchModel
from pixrelay_predictor.pytorch.checkpoints import Checkpoint, read_checkpoint
from pixrelay_predictor.pytorch.weights import Found, find_weights, load_weights, noted
from pixrelay_predictor.spec import ModelSpec, Weights

_IMAGE_TOWER = re.compile(r"clip|_pe_core_")  # in an architecture's name, or in its weights' tag


class _Headless(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: torch.Tensor) -> Any:
        return self.model.forward_head(self.model.forward_features(images), pre_logits=True)


def load_timm(spec: ModelSpec, snapshot: Snapshot) -> TorchModel:
    about = flattened(snapshot.config)
    arguments = _arguments(snapshot.config, about)
    overlay = {key: about[key] for key in ("input_size", "fixed_input_size") if about.get(key)}
    module: Any = timm.create_model(
        about["architecture"], pretrained_cfg_overlay=overlay, **arguments
    )
    about = {**module.pretrained_cfg, "tag": None, "notes": None, **about}
    found = _load_into(module, about, spec, snapshot)
    facts = Facts(recipe=recipe_of(about))
    facts = noted(facts, found, spec.overrides) if spec.weights else facts
    labels = labels_of(about)
    if not (labels or spec.overrides.labels) and _head_is_a_projection(module, about):
        reason = "its head is the projection of a CLIP image tower"
        if "QuickGELU" in str(about["notes"]) and not _has_trained_bias(module):
            _use_quick_gelu(module)
            reason += ", which runs with QuickGELU, as it was trained"
        if spec.overrides.allows("embedding"):
            facts = facts.decided(reason, task="embedding")
    elif spec.wants_features:
        module = _Headless(module)
    elif module.num_classes:
        facts = snapshot.with_its_scores(replace(facts, labels=labels, has_classifier_head=True))
        if spec.weights and not about.get("label_names"):  # labels guessed from the class count
            facts = with_proved_labels(facts, module)
    elif arguments.get("global_pool") != "" and spec.overrides.allows("embedding"):
        facts = facts.decided("it has no head", task="embedding")
    return TorchModel(module.eval(), facts, from_library=True)


def _arguments(config: dict[str, Any], about: dict[str, Any]) -> dict[str, Any]:
    """As in timm, a config can't set the factory's own parameters, such as `checkpoint_path`."""
    reserved = inspect.signature(timm.create_model).parameters
    arguments = {k: v for k, v in (config.get("model_args") or {}).items() if k not in reserved}
    if "num_classes" in about:
        arguments["num_classes"] = about["num_classes"]
    if config.get("architectures") == ["TimmWrapperModel"]:  # transformers builds it with no head
        arguments["num_classes"] = 0
    if config.get("global_pool"):
        arguments.setdefault("global_pool", config["global_pool"])
    if "input_size" in about:
        arguments.setdefault("in_chans", about["input_size"][0])
    return arguments


def _load_into(module: Any, about: dict[str, Any], spec: ModelSpec, snapshot: Snapshot) -> Found:
    """Loads the weights, and resizes the head to match them."""
    paths = [spec.weights.file] if spec.weights else snapshot.weights
    checkpoint = Checkpoint()
    for shard in map(read_checkpoint, paths):
        checkpoint.values |= shard.values
    found = find_weights(checkpoint, module, spec.weights or Weights(paths[0]))
    state = found.state
    # Each family has this function, for the keys of older releases and of its authors' own code.
    convert = getattr(inspect.getmodule(module), "checkpoint_filter_fn", None)
    if convert and state.keys() != module.state_dict().keys():
        state = convert(state, module)
    heads = module.pretrained_cfg.get("classifier") or ""
    heads = [heads] if isinstance(heads, str) else heads
    rows = len(state.get(f"{heads[0]}.weight", ()))
    if (offset := about.get("label_offset")) and rows == module.num_classes + offset:
        keys = [f"{head}.{part}" for head in heads for part in ("weight", "bias")]
        state = state | {key: state[key][offset:] for key in keys}  # drop the background class
    elif rows and rows != module.num_classes:
        module.reset_classifier(rows)
    load_weights(module, found := replace(found, state=state))
    return found


def _head_is_a_projection(module: Any, about: dict[str, Any]) -> bool:
    """Whether the head is a CLIP tower's projection, which timm stores like a classifier.

    A classifier fine-tuned from such a tower has the same name, but another width and a bias.
    """
    name = ".".join(filter(None, (about["architecture"], about["tag"])))
    if not (module.num_classes and _IMAGE_TOWER.search(name)):
        return False
    published = timm.get_pretrained_cfg(name) if name in timm.list_pretrained() else None
    is_as_published = published is not None and published.num_classes == module.num_classes
    return is_as_published or not _has_trained_bias(module)


def _has_trained_bias(module: Any) -> bool:
    """Most projections have no bias, so timm fills it with zeros. Training would change those."""
    bias = getattr(module.get_classifier(), "bias", None)
    return bias is not None and bool(bias.any())


def _use_quick_gelu(module: torch.nn.Module) -> None:
    """timm builds OpenAI's towers with GELU, and only notes that they were trained otherwise."""
    for name, layer in list(module.named_modules()):
        if isinstance(layer, torch.nn.GELU | GELU):
            module.set_submodule(name, QuickGELU())
