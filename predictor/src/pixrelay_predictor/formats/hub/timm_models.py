"""timm models, with the recipe and labels of their own configuration."""

import inspect
import math
from dataclasses import replace
from typing import Any

import timm
import torch
from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset

from pixrelay.imaging.recipe import Recipe
from pixrelay.model.facts import Facts
from pixrelay.model.labels import labels_by_key
from pixrelay_predictor.formats.hub.files import Snapshot
from pixrelay_predictor.pytorch import TorchModel
from pixrelay_predictor.pytorch.checkpoints import Checkpoint, read_checkpoint
from pixrelay_predictor.pytorch.weights import find_weights, load_weights
from pixrelay_predictor.spec import ModelSpec, Weights


class _Headless(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: torch.Tensor) -> Any:
        return self.model.forward_head(self.model.forward_features(images), pre_logits=True)


def load_timm(spec: ModelSpec, snapshot: Snapshot) -> TorchModel:
    config = snapshot.config
    # Old repositories keep everything at the top level; in newer ones the top level wins.
    about = {**config.get("pretrained_cfg", {}), **config}
    arguments = dict(config.get("model_args") or {})
    if "num_classes" in about:
        arguments["num_classes"] = about["num_classes"]
    if config.get("global_pool"):
        arguments.setdefault("global_pool", config["global_pool"])
    if "input_size" in about:
        arguments.setdefault("in_chans", about["input_size"][0])
    overlay = {"input_size": tuple(about["input_size"])} if "input_size" in about else None
    module: Any = timm.create_model(
        config["architecture"], pretrained_cfg_overlay=overlay, **arguments
    )
    about = {**module.pretrained_cfg, **about}

    paths = [spec.weights.file] if spec.weights else snapshot.weights
    checkpoint = Checkpoint()
    for shard in map(read_checkpoint, paths):
        checkpoint.values |= shard.values
    found = find_weights(checkpoint, module, spec.weights or Weights(paths[0]))
    # Each family has this function, for the keys of older releases and of its authors' own code.
    convert = getattr(inspect.getmodule(module), "checkpoint_filter_fn", None)
    if convert and found.state.keys() != module.state_dict().keys():
        found = replace(found, state=convert(found.state, module))
    heads = module.pretrained_cfg.get("classifier") or ""
    head = found.state.get(f"{heads if isinstance(heads, str) else heads[0]}.weight")
    if head is not None and len(head) != module.num_classes:
        module.reset_classifier(len(head))
    load_weights(module, found)
    facts = Facts(recipe=recipe_of(about), origins=found.origins if spec.weights else {})
    if spec.wants_features:
        module = _Headless(module)
    elif module.num_classes:
        facts = replace(facts, labels=_labels(about), has_classifier_head=True)
        facts = snapshot.with_its_scores(facts)
    elif arguments.get("global_pool") != "" and spec.overrides.allows("embedding"):
        facts = facts.decided("it has no head", task="embedding")
    return TorchModel(module.eval(), facts, from_library=True)


def recipe_of(about: dict[str, Any]) -> Recipe:
    depth, height, width = about["input_size"]
    share = about.get("crop_pct") or 0.875
    scaled = (math.floor(height / share), math.floor(width / share))
    mode = about.get("crop_mode") or "center"
    fields = {
        "size": (height, width),
        "resize": min(scaled) if mode == "center" else scaled,
        "interpolation": about["interpolation"],
        "channels": "L" if depth == 1 else "RGB",
        "mean": about["mean"][:depth],
        "std": about["std"][:depth],
    }
    if mode == "border":
        background = [round(255 * value) for value in (list(about["mean"]) * 3)[:3]]
        fields |= {"mode": "pad", "resize": scaled, "background": background}
    return Recipe.model_validate(fields)


def _labels(about: dict[str, Any]) -> tuple[str, ...] | None:
    if names := about.get("label_names"):
        if isinstance(names, dict):
            names = labels_by_key(names, about["num_classes"])
        descriptions = about.get("label_descriptions")
        descriptions = descriptions if isinstance(descriptions, dict) else {}
        return tuple(str(descriptions.get(name, name)) for name in names)
    if subset := infer_imagenet_subset(about):
        synonyms = ImageNetInfo(subset).label_descriptions()
        return tuple(text.partition(",")[0] for text in synonyms)
    return None
