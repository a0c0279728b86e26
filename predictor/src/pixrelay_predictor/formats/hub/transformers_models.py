"""Hugging Face transformers vision models, with the recipe of their image processor."""

from contextlib import suppress
from dataclasses import replace
from inspect import signature
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from transformers.quantizers.auto import AutoHfQuantizer

from pixrelay.errors import StartupError
from pixrelay.imaging.recipe import Recipe
from pixrelay.model.facts import Facts
from pixrelay.settings import TaskName
from pixrelay.tasks.zero_shot import TEMPLATE
from pixrelay_predictor.formats.hub.detectors import box_layout_of
from pixrelay_predictor.formats.hub.files import Snapshot, labels_in
from pixrelay_predictor.formats.hub.padding import Padded
from pixrelay_predictor.formats.hub.processors import processor_in, recipe_of
from pixrelay_predictor.formats.hub.two_towers import Library, ZeroShot, image_features, with_texts
from pixrelay_predictor.pytorch import TorchModel
from pixrelay_predictor.spec import ModelSpec

# For each of these tasks, what its models are called, and the outputs that it reads.
_HEADS: dict[TaskName, tuple[str, tuple[str, ...]]] = {
    "detection": ("ForObjectDetection", ("logits", "pred_boxes")),
    "segmentation": ("ForSemanticSegmentation", ("logits",)),
}
_MODEL_CODE = ("AutoConfig", "AutoModel", "AutoBackbone")  # how such keys of an auto_map begin


class Vision(torch.nn.Module):
    """Gives a classifier's logits, a two-tower model's embedding, or its named tensors."""

    def __init__(self, model: Any, is_classifier: bool, names: tuple[str, ...] = ()) -> None:
        super().__init__()
        self.model = model
        self.is_classifier = is_classifier
        self.names = names  # empty: all

    def forward(self, images: torch.Tensor) -> Any:
        if self.is_classifier:
            outputs = self.model(pixel_values=images)
            return outputs.logits if "logits" in outputs else outputs[0]
        if hasattr(self.model, "get_image_features"):
            return {"image_embeds": image_features(self.model, images)}
        outputs = self.model(pixel_values=images)
        names = self.names or outputs
        return {name: outputs[name] for name in names if isinstance(outputs[name], torch.Tensor)}


class ClassToken(torch.nn.Module):
    """Stands in for a pooler that was never trained."""

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return tokens[:, 0]


def load_transformers(spec: ModelSpec, snapshot: Snapshot) -> TorchModel:
    if spec.weights:
        raise StartupError("--weights does not apply to transformers; use save_pretrained's folder")
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    model = model_in(snapshot)
    kind = type(model).__name__
    recipe, problem = recipe_of(snapshot.folder, getattr(model.config, "num_channels", 3))
    facts = Facts(recipe_problem=problem).decided("its image processor", recipe=recipe)
    facts = _with_own_task(facts, model, spec, snapshot)
    if snapshot.texts and hasattr(model, "get_text_features"):
        library = Library(model, snapshot.folder, recipe)
        zero_shot = ZeroShot(library, snapshot.texts).eval()
        facts = replace(facts, labels=snapshot.texts, has_built_in_labels=True)
        facts = facts.decided("as in its pipeline", scores=library.scores).noting(texts=TEMPLATE)
        return TorchModel(zero_shot, facts, from_library=True)
    is_classifier = "ForImageClassification" in kind
    if is_classifier and spec.wants_features:
        if not hasattr(model, "classifier") or hasattr(model, "classifier_distill"):
            raise StartupError(f"{kind} has no one head to take off; use FILE.py")
        model.classifier = torch.nn.Identity()
    elif is_classifier:
        facts = snapshot.with_its_scores(replace(facts, labels=_labels(model)))
        if not facts.scores and model.config.num_labels == 1:
            facts = facts.decided("as in its pipeline", scores="sigmoid")
    is_detector = "ForObjectDetection" in kind
    if recipe.mode == "corner" and not (is_classifier or hasattr(model, "get_image_features")):
        model = Padded(model, recipe)
    module = Vision(model, is_classifier, _HEADS[facts.task][1] if facts.task else ()).eval()
    photos = TorchModel(module, facts, from_library=True, branches_are_shortcuts=is_detector)
    if snapshot.has_vocabulary and hasattr(model, "get_text_features") and not is_detector:
        return with_texts(photos, model, snapshot.folder, spec.name)
    return photos


def _with_own_task(facts: Facts, model: Any, spec: ModelSpec, snapshot: Snapshot) -> Facts:
    """A detector or a segmenter gets that task and its labels, unless the user wants another."""
    kind, asked = type(model).__name__, spec.overrides.task
    if asked in _HEADS and _HEADS[asked][0] not in kind:
        raise StartupError(f"--task {asked} needs a model {_HEADS[asked][0]}, not {kind}")
    task = next((task for task, (head, _) in _HEADS.items() if head in kind), None)
    if not (task and spec.overrides.allows(task)):
        return facts
    if task == "detection":
        shape = (facts.recipe or Recipe()).sample_shape
        if layout := box_layout_of(model, processor_in(snapshot.folder), shape):
            facts = facts.decided("as its image processor reads them", box_layout=layout)
        elif asked:
            raise StartupError(
                f"{kind} makes its boxes otherwise than the DETR family does; "
                "use --task raw and a hook"
            )
        else:
            return facts
    return replace(facts, labels=_labels(model)).decided(f"it is a {kind}", task=task)


def _labels(model: Any) -> tuple[str, ...]:
    return labels_in(model.config.id2label, model.config.num_labels)


def model_in(snapshot: Snapshot) -> Any:
    """Loads the model, and refuses it if weights are missing or its config can't be honoured."""
    name = (snapshot.config.get("architectures") or [""])[0]
    known = getattr(transformers, name, None) if name else None
    _check_config(snapshot.config, known)
    if not known:  # perhaps a trainer's subclass; like the pipeline, go by `model_type`
        with suppress(ValueError):  # this type has no classifier
            model, report = _loaded(transformers.AutoModelForImageClassification, snapshot)
            if not (report["missing_keys"] or report["unexpected_keys"]):
                return model
    model, report = _loaded(known or transformers.AutoModel, snapshot)
    built = type(model).__name__
    if name and not known and (unused := sorted(report["unexpected_keys"])):
        raise StartupError(
            f"transformers has no {name}, and its {built} would leave out {unused[0]}; "
            "build the model in FILE.py, or export it"
        )
    missing = sorted(report["missing_keys"])  # transformers would fill them at random
    if missing and _lacks_only_its_pooler(model, missing):
        has_token = hasattr(model.pooler, "dense") and hasattr(model.embeddings, "cls_token")
        model.pooler = ClassToken() if has_token else None
    elif missing:
        raise StartupError(f"the weights lack {len(missing)} of {built}'s: {missing[0]}")
    return model


def _check_config(config: dict[str, Any], builder: Any) -> None:
    """Refuses configs that transformers loads without an error, but that give wrong answers."""
    own_code = config.get("auto_map") or {}
    has_text_head = config["model_type"] in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if builder.can_generate() if builder else has_text_head:
        raise StartupError(
            f"{builder.__name__ if builder else 'it'} generates text, which takes many runs of the "
            "model; serve it with a hook (--preprocess FILE.py) whose `process` calls `generate`"
        )
    if classes := [name for key, name in own_code.items() if key.startswith(_MODEL_CODE)]:
        raise StartupError(
            f"the auto_map in its config names {classes[-1]}, code that pixrelay doesn't run; "
            "build the model in FILE.py, or export it"
        )
    if (how := config.get("quantization_config")) and not _can_load(how):
        raise StartupError(
            f"transformers doesn't know the method in its quantization_config "
            f"({how.get('quant_method')}), and would misread the weights; serve the model from "
            "before it was quantized, or export it"
        )


def _can_load(quantization: dict[str, Any]) -> bool:
    is_supported: Any = AutoHfQuantizer.supports_quant_method
    with suppress(ValueError):  # it names no method
        return bool(is_supported(quantization))
    return False


def _lacks_only_its_pooler(model: Any, missing: list[str]) -> bool:
    """True of a model built with `add_pooling_layer=False`, which its config doesn't record."""
    pooler = {name for name in model.state_dict() if name.startswith("pooler.")}
    return {*missing} == pooler and "add_pooling_layer" in signature(type(model)).parameters


def _loaded(builder: Any, snapshot: Snapshot) -> Any:
    return builder.from_pretrained(
        snapshot.folder,
        dtype=torch.float32,
        weights_only=True,
        output_loading_info=True,
        local_files_only=True,
        trust_remote_code=False,
    )
