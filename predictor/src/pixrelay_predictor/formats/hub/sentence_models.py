"""A sentence-transformers model: a transformers backbone, and the modules that follow it."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from pixrelay.errors import StartupError
from pixrelay.model.facts import Facts
from pixrelay_predictor.formats.hub.files import CONFIG, Snapshot
from pixrelay_predictor.formats.hub.processors import recipe_of
from pixrelay_predictor.formats.hub.sentence_files import MODULES, WAY_OUT, Module, Modules
from pixrelay_predictor.formats.hub.transformers_models import model_in
from pixrelay_predictor.formats.hub.two_towers import image_features, with_texts
from pixrelay_predictor.pytorch import TorchModel
from pixrelay_predictor.pytorch.checkpoints import read_checkpoint
from pixrelay_predictor.spec import ModelSpec

_TOKENS, _VECTOR = "token_embeddings", "sentence_embedding"


def _weighted_mean(tokens: Tensor) -> Tensor:
    weights = torch.arange(1, tokens.shape[1] + 1, device=tokens.device)
    return (tokens * (weights / weights.sum())[:, None]).sum(1)


# For each pooling mode: its flag in older configs, and its function. If a config has several flags,
# their vectors are concatenated in this order.
_POOLINGS: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {
    "cls": ("cls_token", lambda tokens: tokens[:, 0]),
    "max": ("max_tokens", lambda tokens: tokens.amax(1)),
    "mean": ("mean_tokens", lambda tokens: tokens.mean(1)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda t: t.sum(1) / math.sqrt(t.shape[1])),
    "weightedmean": ("weightedmean_tokens", _weighted_mean),
    "lasttoken": ("lasttoken", lambda tokens: tokens[:, -1]),
}
_SWITCHES = {f"pooling_mode_{switch}": mode for mode, (switch, _) in _POOLINGS.items()}
# Each module's settings that we follow, or that apply to texts alone. Any other stops the load.
_KNOWN = {
    "Pooling": {"pooling_mode", *_SWITCHES, "include_prompt"}
    | {"embedding_dimension", "word_embedding_dimension"},
    "Dense": {"in_features", "out_features", "bias", "activation_function", "use_residual"},
    "LayerNorm": {"dimension"},
    "Normalize": set(),
    "Dropout": {"dropout"},
}
_KNOWN["Transformer"] = _KNOWN["CLIPModel"] = {
    *("transformer_task", "modality_config", "processing_kwargs", "unpad_inputs"),
    *("max_seq_length", "do_lower_case", "query_length", "document_length"),
}
_TEXT_SETTINGS = ("processing_kwargs", "do_lower_case", "query_length", "document_length")


class _Pooling(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        switched = [mode for switch, mode in _SWITCHES.items() if config.get(switch)]
        modes = config.get("pooling_mode") or switched or "mean"
        self.modes = [modes] if isinstance(modes, str) else modes
        if unknown := [mode for mode in self.modes if mode not in _POOLINGS]:
            raise _unfollowed("Pooling", f"the mode {unknown[0]}")

    def forward(self, tokens: Tensor) -> Tensor:
        return torch.cat([_POOLINGS[mode][1](tokens) for mode in self.modes], -1)


class _Dense(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        sizes = config["in_features"], config["out_features"]
        self.linear = nn.Linear(*sizes, bias=config.get("bias", True))
        name = config.get("activation_function", "torch.nn.Tanh")
        if not (name.startswith("torch.nn.") and hasattr(nn, kind := name.rpartition(".")[2])):
            raise _unfollowed("Dense", f"the activation {name}")
        self.activation = getattr(nn, kind)()
        self.residual: nn.Module | None = None
        if config.get("use_residual"):
            self.residual = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, bias=False)

    def forward(self, vectors: Tensor) -> Any:
        result = self.activation(self.linear(vectors))
        return result if self.residual is None else result + self.residual(vectors)


class _Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors, dim=-1)


class _Embedder(nn.Module):
    """Gives the backbone's tensors under transformers' names, and then the library's vector."""

    def __init__(self, model: Any, output: str, steps: nn.Module, width: int | None) -> None:
        super().__init__()
        self.model, self.output, self.steps, self.width = model, output, steps, width

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        if self.output == "image_embeds":
            return {self.output: self._vectors(image_features(self.model, images))}
        outputs = self.model(pixel_values=images)
        vectors = self._vectors(outputs[self.output])
        others = {k: v for k, v in outputs.items() if isinstance(v, Tensor) and v is not vectors}
        return others | {_VECTOR: vectors}

    def _vectors(self, features: Tensor) -> Tensor:
        if features.ndim == 4:  # each position in a feature map is a token
            features = features.flatten(2).transpose(1, 2)
        vectors: Tensor = self.steps(features)
        return vectors[..., : self.width] if self.width else vectors


def load_sentence_model(spec: ModelSpec, snapshot: Snapshot, modules: Modules) -> TorchModel:
    if spec.weights:
        raise StartupError("--weights does not apply to sentence-transformers; use its save")
    if spec.overrides.labels:
        raise StartupError(f"its {MODULES} makes it an embedder; leave the labels out")
    output, given = _backbones_output(modules.backbone)
    steps = nn.Sequential()
    for step in modules.steps:
        given = _checked(step, given)
        steps.append(_built(step))
    if given != _VECTOR:
        raise StartupError(f"its {MODULES} lists no Pooling, so it gives no vector; {WAY_OUT}")
    model = _backbone(snapshot)
    recipe, problem = recipe_of(snapshot.folder, getattr(model.config, "num_channels", 3))
    facts = Facts(recipe_problem=problem).decided("its image processor", recipe=recipe)
    if spec.overrides.allows("embedding"):
        kinds = ", ".join(module.kind for module in (modules.backbone, *modules.steps))
        facts = facts.decided(f"its {MODULES} lists {kinds}", task="embedding")
    module = _Embedder(model, output, steps, modules.truncate_dim)
    photos = TorchModel(module.eval(), facts, from_library=True)
    if (
        output == "image_embeds"
        and snapshot.has_vocabulary
        and _treats_texts_plainly(modules, model)
    ):
        return with_texts(photos, model, snapshot.folder, spec.name, steps)
    return photos


def _treats_texts_plainly(modules: Modules, model: Any) -> bool:
    """Whether sentence-transformers gives the same text vectors as transformers, up to scale."""
    own = modules.has_prompt or any(map(modules.backbone.config.get, _TEXT_SETTINGS))
    return model.config.model_type == "clip" and modules.keeps_directions and not own


def _backbones_output(module: Module) -> tuple[str, str]:
    """The name of the backbone's output in transformers, and in sentence-transformers."""
    config, is_clip = module.config, module.kind == "CLIPModel"
    _check_keys(module)
    if (task := config.get("transformer_task", "feature-extraction")) != "feature-extraction":
        raise _unfollowed(module.kind, f"the transformer_task {task}")
    if {"image", "common"} & (config.get("processing_kwargs") or {}).keys():
        raise _unfollowed(module.kind, "processing_kwargs for images")
    if not (modalities := config.get("modality_config")):
        return ("image_embeds", _VECTOR) if is_clip else ("last_hidden_state", _TOKENS)
    image = {} if "message" in modalities else modalities.get("image", {})
    match image.get("method"), image.get("method_output_name"):
        case "get_image_features", "pooler_output" | None:
            return "image_embeds", config["module_output_name"]
        case "forward", "last_hidden_state" | "pooler_output" as output:
            return output, config["module_output_name"]
    raise _unfollowed(module.kind, f"the modality_config {modalities}")


def _checked(step: Module, given: str) -> str:
    """Checks that a step takes the previous module's output. Returns its own output's name."""
    _check_keys(step)
    if step.kind == "Pooling":
        takes, gives = _TOKENS, _VECTOR
    else:
        takes = step.config.get("module_input_name", _VECTOR)
        gives = step.config.get("module_output_name") or takes
    if takes != given:
        raise _unfollowed(step.kind, f"{takes} as its input, after a module that gives {given}")
    return gives


def _check_keys(module: Module) -> None:
    known = _KNOWN[module.kind] | {"module_input_name", "module_output_name"}
    if unknown := [key for key, value in module.config.items() if value and key not in known]:
        raise _unfollowed(module.kind, f"the setting {unknown[0]}")


def _built(step: Module) -> nn.Module:
    module: nn.Module
    match step.kind:
        case "Pooling":
            module = _Pooling(step.config)
        case "Dense":
            module = _Dense(step.config)
        case "LayerNorm":
            module = nn.Sequential()
            module.add_module("norm", nn.LayerNorm(step.config["dimension"]))
        case "Normalize":
            module = _Normalize()
        case _:
            module = nn.Identity()  # a Dropout
    if step.weights:
        module.load_state_dict(read_checkpoint(step.weights).values)
    return module


def _backbone(snapshot: Snapshot) -> Any:
    """sentence-transformers loads the base model, whichever head the folder's config names."""
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    base = MODEL_MAPPING_NAMES.get(snapshot.config.get("model_type", ""))
    if not isinstance(base, str):
        raise StartupError(f"transformers has no base model for its {CONFIG}; {WAY_OUT}")
    return model_in(replace(snapshot, config=snapshot.config | {"architectures": [base]}))


def _unfollowed(kind: str, what: str) -> StartupError:
    return StartupError(
        f"the {kind} in its {MODULES} has {what}, which we can't apply to a photo; {WAY_OUT}"
    )
