"""All that a caller needs to know about a model, and how it travels in the model's metadata."""

import hashlib
import random
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import orjson
from pydantic import TypeAdapter

from pixrelay.errors import NotFoundError, quoted
from pixrelay.imaging.recipe import Recipe
from pixrelay.model.contract import TensorSpec
from pixrelay.model.facts import BoxDetails, TextTower, Traits
from pixrelay.model.pipelines import Pipeline
from pixrelay.settings import TASKS, TaskName

# The version of the published properties. A transformer relays the photos of a model whose version
# is above its own, so only a model that needs the newest one states it.
_SCHEMA, _PLAIN_SCHEMA = 3, 2
NO_REGIONS = "needs a recipe, and must take nothing but a photo"


@dataclass(frozen=True)
class ModelInfo(Traits):
    """A model as it is served. Without a recipe, it takes no images."""

    name: str
    task: TaskName = "raw"
    max_batch_size: int = 0  # 0: there is no batch dimension, so never join or split requests
    # A hook or handler reads the payloads, so a transformer relays them. Published as `hooked`.
    has_custom_io: bool = False
    platform: str = ""
    versions: tuple[str, ...] = ("1",)  # the last is the one that this describes
    digest: str = ""  # of its weights; empty where the predictor gives none
    recipe_problem: str = ""  # why it has no recipe, if ImageNet's is known to be wrong
    has_built_in_labels: bool = False  # as in a zero-shot classifier; they can't be replaced
    is_foreign: bool = False  # it runs on a third-party server
    # Each version's traffic share, for requests that name none. Empty outside a repository.
    traffic: Mapping[str, float] = field(default_factory=dict, compare=False)
    tiling: Mapping[str, str] = field(default_factory=dict, compare=False)  # defaults of options
    pipeline: Pipeline | None = None
    # A pipeline's two models, each as NAME/VERSION, once they have been chosen. Its labels are
    # then the detector's, and its digest stands for both models.
    members: tuple[str, ...] = ()

    @property
    def takes_photos(self) -> bool:
        """Whether we decode images for it. A hook or handler may do that itself."""
        return bool(self.recipe or self.pipeline)

    @property
    def takes_regions(self) -> bool:
        """Whether it can be shown tiles or crops, which come with no other input."""
        return self.takes_photos and len(self.inputs) < 2

    def without_members(self) -> Self:
        return replace(self, members=(), labels=None, digest="")

    @property
    def version(self) -> str:
        return self.versions[-1] if self.versions else ""

    def draw_version(self) -> str:
        """Picks a version at random, by traffic share, for a request that names none."""
        if len(self.traffic) < 2:
            return self.version
        return random.choices([*self.traffic], [*self.traffic.values()])[0]

    @cached_property
    def fingerprint(self) -> str:
        """A hash that changes whenever work prepared for the old model would be wrong."""
        if self.members:  # it begins as the definition's does, which is all that a registry knows
            return self.without_members().fingerprint + self.digest[-16:]
        identity = orjson.dumps([self._properties, self.version, self.digest])
        return hashlib.sha256(identity).hexdigest()[:16]

    def accepts(self, fingerprint: str | None) -> bool:
        """Whether a request with this fingerprint, or with none, was prepared for this model."""
        if fingerprint and self.pipeline and not self.members:
            return fingerprint.startswith(self.fingerprint)
        return fingerprint in (None, self.fingerprint)

    @cached_property
    def _properties(self) -> dict[str, str]:
        contract = {"inputs": self.inputs, "outputs": self.outputs}
        boxes = {"box_layout": self.box_layout, "nms_iou": self.nms_iou}
        parts = {"text_tower": self.text_tower, "box_details": self.box_details}
        is_new = self.pipeline or self.tiling or self.box_details
        return {
            "schema": str(_SCHEMA if is_new else _PLAIN_SCHEMA),
            "task": self.task,
            "scores": self.scores or "softmax",
            "recipe": self.recipe.model_dump_json() if self.recipe else "null",
            "labels": orjson.dumps(self.labels).decode(),
            "contract": orjson.dumps(contract, asdict, orjson.OPT_PASSTHROUGH_DATACLASS).decode(),
            "max_batch_size": str(self.max_batch_size),
            "hooked": orjson.dumps(self.has_custom_io).decode(),
            **{key: str(value) for key, value in boxes.items() if value is not None},
            **{key: orjson.dumps(value).decode() for key, value in parts.items() if value},
            **({"tiling": orjson.dumps(self.tiling).decode()} if self.tiling else {}),
            **({"pipeline": self.pipeline.model_dump_json()} if self.pipeline else {}),
        }

    def check_version(self, version: str) -> None:
        if version and self.versions and version not in self.versions:
            raise NotFoundError(
                f"{self.name} has no version {quoted(version)}; it has {', '.join(self.versions)}"
            )

    def to_metadata(self) -> dict[str, Any]:
        """The Open Inference Protocol's model metadata. gRPC allows only strings as properties."""
        properties = {**self._properties, "fingerprint": self.fingerprint}
        if self.digest:
            properties["digest"] = self.digest
        # A transformer needs these two to apply --recipe imagenet as the predictor would.
        if self.shown_recipe:
            properties["shown_recipe"] = self.shown_recipe.model_dump_json()
        if self.recipe_problem:
            properties["recipe_problem"] = self.recipe_problem
        if self.scores is None and not self.has_custom_io:  # 0.2.0 needs a value under scores
            properties["scores_undecided"] = "true"
        if self.has_built_in_labels:
            properties["built_in_labels"] = "true"
        if self.yolo_metadata:
            properties["yolo_metadata"] = self.yolo_metadata
        if self.members:
            properties["members"] = orjson.dumps(self.members).decode()
        if self.traffic:
            properties["traffic"] = orjson.dumps(self.traffic).decode()
        return {
            "name": self.name,
            "versions": list(self.versions),
            "platform": self.platform,
            "inputs": [_tensor_metadata(spec) for spec in self.inputs],
            "outputs": [_tensor_metadata(spec) for spec in self.outputs],
            "properties": properties,
        }

    @classmethod
    def from_metadata(cls, metadata: dict[str, Any]) -> Self:
        """Reads all of pixrelay's metadata, and only the standard fields of another server's."""
        info = cls(
            name=metadata.get("name", ""),
            platform=metadata.get("platform") or "",
            versions=tuple(metadata.get("versions") or ()),
        )
        if published_fingerprint(metadata) is None:
            inputs, outputs = (_foreign_specs(metadata.get(key)) for key in ("inputs", "outputs"))
            return replace(info, inputs=inputs, outputs=outputs, is_foreign=True)
        properties = metadata["properties"]
        # Where 0.2.0 publishes new_recipe or has_hook, its recipe or hooked is a placeholder.
        recipe_key = "new_recipe" if "new_recipe" in properties else "recipe"
        contract, recipe, labels = (
            orjson.loads(properties[key]) for key in ("contract", recipe_key, "labels")
        )
        shown, tower = properties.get("shown_recipe"), properties.get("text_tower")
        pipeline, details = properties.get("pipeline"), properties.get("box_details")
        # We can't reproduce a newer predictor's answers, so relay the photos as if it had a hook.
        is_newer = int(properties.get("schema", 1)) > _SCHEMA or properties["task"] not in TASKS
        return replace(
            info,
            inputs=tuple(TensorSpec(**spec) for spec in contract["inputs"]),
            outputs=tuple(TensorSpec(**spec) for spec in contract["outputs"]),
            recipe=None if recipe is None else Recipe(**recipe),
            shown_recipe=Recipe.model_validate_json(shown) if shown else None,
            recipe_problem=properties.get("recipe_problem", ""),
            has_built_in_labels="built_in_labels" in properties,
            labels=None if labels is None else tuple(labels),
            task=properties["task"],
            max_batch_size=int(properties["max_batch_size"]),
            has_custom_io=is_newer or properties.get("has_hook", properties["hooked"]) == "true",
            scores=None
            if "scores_undecided" in properties
            else properties.get("scores", "softmax"),
            box_layout=properties.get("box_layout"),
            nms_iou=float(properties["nms_iou"]) if "nms_iou" in properties else None,
            box_details=TypeAdapter(BoxDetails).validate_json(details)
            if details and not is_newer
            else None,
            text_tower=TypeAdapter(TextTower).validate_json(tower) if tower else None,
            yolo_metadata=properties.get("yolo_metadata", ""),
            digest=properties.get("digest", ""),
            traffic=orjson.loads(properties.get("traffic", "{}")),
            tiling=orjson.loads(properties.get("tiling", "{}")),
            pipeline=Pipeline.model_validate_json(pipeline) if pipeline else None,
            members=tuple(orjson.loads(properties.get("members", "[]"))),
        )


def published_fingerprint(metadata: dict[str, Any]) -> str | None:
    """None for a server that is not pixrelay."""
    if "contract" not in (properties := metadata.get("properties") or {}):
        return None
    return str(properties.get("build", properties["fingerprint"]))  # 0.2.0 calls it build


def _tensor_metadata(spec: TensorSpec) -> dict[str, Any]:
    return {"name": spec.name, "datatype": spec.dtype, "shape": list(spec.shape)}


def _foreign_specs(tensors: list[dict[str, Any]] | None) -> tuple[TensorSpec, ...]:
    # Other servers enforce their own contract, and their metadata is often loose about it.
    return tuple(
        TensorSpec(t["datatype"], t.get("shape", ()), name=t["name"], enforce_shape=False)
        for t in tensors or ()
    )
