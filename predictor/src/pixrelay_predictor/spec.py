"""What to load and how to run it. The loader works from a `ModelSpec`, not from the settings."""

import math
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from pixrelay.errors import StartupError
from pixrelay.model.info import ModelInfo
from pixrelay.model.overrides import Overrides
from pixrelay.settings import CACHE_BYTES, ModelSettings
from pixrelay.stores.cache import Holder
from pixrelay.tasks import TASK_CLASSES
from pixrelay.tensors import Array

MODEL_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Reshape:
    """Triton's `reshape`: callers see one shape, and the model another."""

    name: str
    is_input: bool
    seen: Shape  # by callers
    own: Shape

    def __post_init__(self) -> None:
        if len({(math.prod(shape), shape.count(-1)) for shape in (self.seen, self.own)}) > 1:
            raise ValueError(f"{self.name}: {[*self.seen]} can't be reshaped to {[*self.own]}")

    def __call__(self, array: Array) -> Array:
        """The free sizes keep their order."""
        before, after = (self.seen, self.own) if self.is_input else (self.own, self.seen)
        free = (size for size, stated in zip(array.shape, before, strict=True) if stated == -1)
        return array.reshape([next(free) if size == -1 else size for size in after])


@dataclass(frozen=True)
class Weights:
    """A user's file of weights for one model, and how to load it."""

    file: Path
    key: str | None = None
    transform_input: bool | None = None  # an argument of two of torchvision's models
    batch_norm_eps: float | None = None  # of four of torchvision's detectors


@dataclass(frozen=True)
class RunOptions:
    engine: str
    device: str
    precision: str
    max_batch_size: int
    cache_dir: Path | None  # None: no conversion is kept or reused
    cache_limit: int = CACHE_BYTES
    is_lean: bool = False  # one compiled copy and no thread of its own; see loading/model_memory.py
    is_repeat: bool = False  # this process has compiled and checked it before


@dataclass(frozen=True)
class ModelSpec:
    name: str
    location: str  # as --model gives it, with an absolute path
    overrides: Overrides
    run: RunOptions
    weights: Weights | None = None  # in place of its own
    hook: Path | None = None  # from a config file
    trial_photo: Path | None = None  # in place of ours
    is_only_model: bool = False  # its process will never load another model
    # These come from a repository.
    version: str | None = None
    reshapes: tuple[Reshape, ...] = ()
    triton_inputs: tuple[str, ...] = ()  # the names in config.pbtxt
    # This process has loaded and checked it before, so no conversion or check is repeated.
    is_reload: bool = False
    # Keeps the model's cache entries from being evicted until it is closed.
    held: Holder = field(default_factory=Holder, compare=False, repr=False)

    @property
    def joins_other_models(self) -> bool:
        """A repository's version is loaded while others serve."""
        return self.version is not None

    @property
    def wants_features(self) -> bool:
        """Whether a classifier is to be built without its head."""
        return TASK_CLASSES[self.overrides.task or "raw"].wants_features

    def check_openvino_is_allowed(self, what: str) -> None:
        if self.run.engine == "torch" or self.run.device.lower() not in ("auto", "cpu"):
            raise StartupError(f"{self.location} is {what}: it runs on OpenVINO, on the CPU")


@dataclass(frozen=True)
class PipelineSpec:
    """A pipeline has no weights, so its config says all that there is to load."""

    info: ModelInfo
    hook: Path | None


def cache_folder(settings: ModelSettings) -> Path:
    if settings.cache_dir:
        return settings.cache_dir
    home = os.path.expanduser("~").removeprefix("~")  # noqa: PTH111  a container may have none
    return Path(os.environ.get("XDG_CACHE_HOME") or f"{home}/.cache", "pixrelay").absolute()
