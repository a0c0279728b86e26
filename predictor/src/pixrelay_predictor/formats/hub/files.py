"""The files of a Hugging Face model, in a folder or from the hub. No framework is imported."""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pixrelay.errors import StartupError, first_line
from pixrelay.model.facts import Facts
from pixrelay.model.text_files import read_json
from pixrelay.settings import Scores
from pixrelay_predictor.spec import ModelSpec

log = logging.getLogger(__name__)

CONFIG = "config.json"
# In order of preference. An index lists the shards of a large model.
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# An image processor alone writes the first, and one that is saved with a tokenizer the second.
_PROCESSORS = ("preprocessor_config.json", "processor_config.json")
_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "spiece.model", "tokenizer.model")
_WITH_VOCABULARY = ("tokenizer_config.json", "merges.txt", "special_tokens_map.json")
_SCORES: dict[str, Scores] = {"multi_label_classification": "sigmoid", "regression": "none"}


@dataclass(frozen=True)
class Snapshot:
    folder: Path
    config: dict[str, Any]
    is_timm: bool
    weights: list[Path]
    other_files: tuple[Path, ...]
    texts: tuple[str, ...]  # the labels that a two-tower model is to choose among

    def with_its_scores(self, facts: Facts) -> Facts:
        """transformers writes a `problem_type`, for the timm models that it wraps too."""
        problem = str(self.config.get("problem_type"))
        scores = _SCORES.get(problem)
        return facts.decided(f"its problem_type is {problem}", scores=scores) if scores else facts


class _MissingFileError(Exception):
    pass


def locate(spec: ModelSpec) -> Snapshot:
    """A model that is whole in the hub's cache is used as it is, without asking the network."""
    if Path(spec.location).is_absolute():
        try:
            return _gather(_reader(Path(spec.location)), spec)
        except _MissingFileError as error:
            export = next(Path(spec.location).glob("*.onnx"), None)
            instead = f"; to serve its ONNX file, give --model {export}" if export else ""
            raise StartupError(f"{spec.location} has no {error}{instead}") from None
    repo, _, revision = spec.location.partition("@")
    revision = revision or "main"
    try:
        return _gather(_reader(_cached_snapshot(repo, revision)), spec)
    except _MissingFileError:
        log.info("downloading %s from the Hugging Face hub", spec.location)
    try:
        return _gather(lambda name: _download(repo, revision, name), spec)
    except _MissingFileError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        if isinstance(cause, OSError) and cause.filename:  # the network's errors name no file
            raise StartupError(
                f"can't keep {repo} in the hub's cache: {cause.filename}: {cause.strerror}. "
                "Let this user write there, or name another folder in HF_HOME"
            ) from None
        raise StartupError(
            f"{spec.location} is no local path, and the Hugging Face hub did not give its "
            f"{error} ({first_line(cause)}). Without a network, give --model a folder of its files"
        ) from None


def _gather(fetch: Callable[[str], Path], spec: ModelSpec) -> Snapshot:
    files = [fetch(CONFIG)]
    config = read_json(files[0])
    is_timm = "architecture" in config
    if not is_timm:
        if "model_type" not in config:
            raise StartupError(f"{files[0]} describes neither a timm nor a transformers model")
        files += _present(fetch, _PROCESSORS)
    has_head = "ForImageClassification" in str(config.get("architectures"))
    has_towers = {"text_config", "vision_config"} <= config.keys() and not has_head
    classifies = has_towers and spec.overrides.task in (None, "classification")
    if texts := (spec.overrides.labels or ()) if classifies else ():
        files += _present(fetch, _VOCABULARIES)  # without one, a tokenizer would be empty
        with suppress(_MissingFileError):
            files += _present(fetch, _WITH_VOCABULARY)
    weights = [] if spec.weights else _weights(fetch)
    return Snapshot(files[0].parent, config, is_timm, weights, tuple(files), texts)


def _weights(fetch: Callable[[str], Path]) -> list[Path]:
    if (path := next(_present(fetch, _WEIGHTS))).suffix != ".json":
        return [path]
    return [fetch(shard) for shard in sorted(set(read_json(path)["weight_map"].values()))]


def _present(fetch: Callable[[str], Path], names: tuple[str, ...]) -> Iterator[Path]:
    """Those of the files that exist. There must be one."""
    errors = []
    for name in names:
        try:
            yield fetch(name)
        except _MissingFileError as error:
            errors.append(error)
    if len(errors) == len(names):
        raise errors[0]


def _reader(folder: Path) -> Callable[[str], Path]:
    def fetch(name: str) -> Path:
        if not (folder / name).is_file():
            raise _MissingFileError(name)
        return folder / name

    return fetch


def _cached_snapshot(repo: str, revision: str) -> Path:
    # The layout is documented. The library's own look-up would import its HTTP client too.
    from huggingface_hub.constants import HF_HUB_CACHE

    root = Path(HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"
    reference = root / "refs" / revision
    return root / "snapshots" / (reference.read_text().strip() if reference.is_file() else revision)


def _download(repo: str, revision: str, name: str) -> Path:
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

    try:
        if name == CONFIG:  # the first file: a download would retry for half a minute
            get_hf_file_metadata(hf_hub_url(repo, name, revision=revision))
        return Path(hf_hub_download(repo, name, revision=revision))
    except Exception as error:  # the HTTP client, and so its errors, change between releases
        raise _MissingFileError(name) from error
