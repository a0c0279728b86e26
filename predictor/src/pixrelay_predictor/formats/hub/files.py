"""The files of a Hugging Face model, in a folder or from the hub. No framework is imported."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from pixrelay.errors import StartupError, first_line
from pixrelay.model.facts import Facts
from pixrelay.model.labels import labels_by_key
from pixrelay.model.text_files import read_json
from pixrelay.settings import Scores
from pixrelay_predictor.formats.hub.sentence_files import MODULES, Modules, read_modules
from pixrelay_predictor.formats.hub.sources import Cached, Folder, MissingFileError, Remote
from pixrelay_predictor.spec import ModelSpec

log = logging.getLogger(__name__)

CONFIG, ADAPTER, OPEN_CLIP = "config.json", "adapter_config.json", "open_clip_config.json"
# In order of preference. An index lists the shards of a large model.
WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# An image processor alone writes the first, and one that is saved with a tokenizer the second.
PROCESSORS = ("preprocessor_config.json", "processor_config.json")
_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "spiece.model", "tokenizer.model")
_WITH_VOCABULARY = (
    "tokenizer_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
)
_SCORES: dict[str, Scores] = {"multi_label_classification": "sigmoid", "regression": "none"}
_IN_THE_MANUAL = 'as under "Other libraries" in docs/models.md'
# The error for each file that marks a model that only its own library can build.
_FOREIGN = {
    ADAPTER: f"its {ADAPTER} is a PEFT adapter, which we don't apply. Merge it into its model, and "
    f"serve the new folder that merge_and_unload().save_pretrained writes, {_IN_THE_MANUAL}",
    OPEN_CLIP: f"its {OPEN_CLIP} describes an open_clip model, which only open_clip can build. "
    f"Build its image tower in FILE.py, {_IN_THE_MANUAL}",
}


@dataclass(frozen=True)
class Snapshot:
    folder: Path
    config: dict[str, Any]
    is_timm: bool
    weights: list[Path]
    other_files: tuple[Path, ...]
    texts: tuple[str, ...]  # the labels that a two-tower model is to choose among
    modules: Modules | None  # of a sentence-transformers model
    has_towers: bool = False
    has_vocabulary: bool = False  # without one, transformers would make an empty tokenizer

    def with_its_scores(self, facts: Facts) -> Facts:
        return with_scores_in(self.config, facts)


def with_scores_in(config: dict[str, Any], facts: Facts) -> Facts:
    """transformers writes a `problem_type`, for the timm models that it wraps too."""
    problem = str(config.get("problem_type"))
    scores = _SCORES.get(problem)
    return facts.decided(f"its problem_type is {problem}", scores=scores) if scores else facts


def labels_in(id2label: dict[Any, Any], count: int) -> tuple[str, ...]:
    """The labels in order. ImageNet's are cut down to their first synonym."""
    labels = labels_by_key(id2label, count)
    is_imagenet = len(labels) == 1000 and labels[0].startswith("tench,")
    return tuple(label.partition(",")[0] for label in labels) if is_imagenet else labels


def locate(spec: ModelSpec) -> Snapshot:
    """A model that is whole in the hub's cache is used as it is, without asking the network."""
    if (folder := Path(spec.location)).is_absolute():
        try:
            return _gather(Folder(folder), spec)
        except MissingFileError as error:
            exports = sorted([*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")])
            instead = f"; to serve its ONNX file, give --model {exports[0]}" if exports else ""
            raise StartupError(f"{spec.location} has no {error}{instead}") from None
    repo, _, revision = spec.location.partition("@")
    revision = revision or "main"
    try:
        snapshot = _gather(cached := Cached(repo, revision), spec)
    except MissingFileError:
        log.info("downloading %s from the Hugging Face hub", spec.location)
    else:
        # Whatever filled the cache may have skipped these files. A timm model needs neither.
        doubts = [name for name in cached.unknown if name.endswith((MODULES, ADAPTER))]
        if snapshot.has_towers and not snapshot.has_vocabulary:
            doubts += [name for name in cached.unknown if name.endswith(_VOCABULARIES)]
        if snapshot.is_timm or not _has_any(repo, cached.commit, *doubts):
            return snapshot
        revision = cached.commit
    try:
        return _gather(Remote(repo, revision), spec)
    except MissingFileError as error:
        cause = _root_cause(error)
        if isinstance(cause, OSError) and cause.filename:  # the network's errors name no file
            raise StartupError(
                f"can't keep {repo} in the hub's cache: {cause.filename}: {cause.strerror}. "
                "Let this user write there, or name another folder in HF_HOME"
            ) from None
        raise StartupError(
            f"{spec.location} is no local path, and the Hugging Face hub did not give its "
            f"{error} ({first_line(cause)}). Without a network, give --model a folder of its files"
        ) from None


@cache  # a load locates its model several times
def _has_any(repo: str, commit: str, *names: str) -> bool:
    """Whether the hub has any of these files. Its answers are cached on disk."""
    try:
        return bool(_found(Remote(repo, commit), names))
    except MissingFileError as error:
        if isinstance(cause := _root_cause(error), OSError) and cause.filename:
            return True  # the file exists, but can't be written to the cache
        log.warning(
            "%s: the hub can't be asked whether it has a file %s, so it is served from the files "
            "in the cache. If they are not all of its files, run: hf download %s",
            *(repo, error, repo),
        )
        return False


def _root_cause(error: BaseException) -> BaseException:
    return _root_cause(error.__cause__) if error.__cause__ else error


def _gather(source: Folder, spec: ModelSpec) -> Snapshot:
    """Fetches the weights last, so that having them shows that the download was complete."""
    root = source.find(CONFIG)
    modules = read_modules(listing, source) if (listing := source.find(MODULES)) else None
    inside = modules.subfolder if modules else ""
    for name in (ADAPTER,) if root or modules else _FOREIGN:
        if source.find(inside + name):
            raise StartupError(_FOREIGN[name])
    files = [source.fetch(inside + CONFIG)]
    config = read_json(files[0])
    is_timm = "architecture" in config
    if not is_timm:
        _check_is_transformers(config, files[0])
        files += _at_least_one(source, inside, PROCESSORS)
    has_head = "ForImageClassification" in str(config.get("architectures"))
    has_towers = {"text_config", "vision_config"} <= config.keys() and not has_head
    classifies = has_towers and spec.overrides.task in (None, "classification")
    vocabularies = []
    if texts := (spec.overrides.labels or ()) if classifies else ():
        vocabularies = _at_least_one(source, inside, _VOCABULARIES)
    elif has_towers:
        vocabularies = _found(source, (inside + name for name in _VOCABULARIES))
    if vocabularies:
        files += vocabularies + _found(source, (inside + name for name in _WITH_VOCABULARY))
    weights = [] if spec.weights else _weights(source, inside, config)
    if modules:
        files += modules.files
        weights += [step.weights for step in modules.steps if step.weights]
    found = Snapshot(files[0].parent, config, is_timm, weights, tuple(files), texts, modules)
    return replace(found, has_towers=has_towers, has_vocabulary=bool(vocabularies))


def _check_is_transformers(config: dict[str, Any], file: Path) -> None:
    if "model_type" in config:
        return
    kind = "neither a timm nor a transformers model"
    if "encoder_name" in config:
        kind = "a model of segmentation_models_pytorch"
    raise StartupError(
        f"{file} describes {kind}. Build it with its own library in FILE.py, {_IN_THE_MANUAL}"
    )


def _weights(source: Folder, inside: str, config: dict[str, Any]) -> list[Path]:
    names = [own] if (own := config.get("transformers_weights")) else WEIGHTS
    if not (path := next(filter(None, (source.find(inside + name) for name in names)), None)):
        if source.find(OPEN_CLIP):
            raise StartupError(_FOREIGN[OPEN_CLIP])
        path = source.fetch(inside + names[0])
    if path.suffix != ".json":
        return [path]
    shards = sorted(set(read_json(path)["weight_map"].values()))
    return [source.fetch(inside + shard) for shard in shards]


def _at_least_one(source: Folder, inside: str, names: tuple[str, ...]) -> list[Path]:
    return _found(source, (inside + name for name in names)) or [source.fetch(inside + names[0])]


def _found(source: Folder, names: Iterable[str]) -> list[Path]:
    return [path for name in names if (path := source.find(name))]
