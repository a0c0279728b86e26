"""What is known of a model before the user's settings apply: from its files and trial runs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self

from pixrelay.imaging.recipe import Recipe
from pixrelay.model.contract import TensorSpec
from pixrelay.settings import BoxLayout, Scores, TaskName

# A box's mask is a weighted sum of an image's prototypes, as in YOLO; a small map that is stretched
# over the box, as in Mask R-CNN; or a map of the whole tensor, as in Mask R-CNN's ONNX export.
MaskLayout = Literal["prototypes", "boxes", "tensor"]


@dataclass(frozen=True, kw_only=True)
class BoxDetails:
    """What a detector gives for each box, beside its place and class."""

    masks: MaskLayout | None = None
    keypoints: tuple[tuple[str, ...], ...] = ()  # their names: for each class, or once for all
    keypoint_fields: int = 0  # for each keypoint in a YOLO's table; 0 if they have their own output

    def keypoint_names(self, index: int) -> tuple[str, ...]:
        return self.keypoints[index if len(self.keypoints) > 1 else 0]


@dataclass(frozen=True, kw_only=True)
class TextTower:
    """The half of a model such as SigLIP or CLIP that embeds texts into its photos' space."""

    max_tokens: int  # including the start and end tokens
    width: int  # of a vector
    # A label's logit is its cosine with the photo, times the scale, plus the bias.
    scale: float
    bias: float
    scores: Scores
    tokenizer: str  # a hash, so that the fingerprint changes with it


@dataclass(frozen=True, kw_only=True)
class Traits:
    """How a model is fed, and how its outputs are read."""

    inputs: tuple[TensorSpec, ...] = ()  # empty: unknown
    outputs: tuple[TensorSpec, ...] = ()
    recipe: Recipe | None = None
    # ImageNet's recipe without the steps that the model was seen to do itself. None if it does
    # none.
    shown_recipe: Recipe | None = None
    labels: tuple[str, ...] | None = None
    scores: Scores | None = None  # None: not stated, and not yet observed
    box_layout: BoxLayout | None = None  # None: the outputs' names must tell
    nms_iou: float | None = None  # None: the layout's default
    box_details: BoxDetails | None = None
    text_tower: TextTower | None = None
    # An Ultralytics export's own metadata, as the Python literal that Ultralytics' client reads.
    yolo_metadata: str = ""
    # Where each value came from. It is text for the log, and nothing is decided by it.
    origins: Mapping[str, str] = field(default_factory=dict, compare=False)

    @property
    def has_instance_masks(self) -> bool:
        return bool(self.box_details and self.box_details.masks)

    def decided(self, origin: str, **values: Any) -> Self:
        """With new values, and a note of where they came from."""
        return replace(self, **values).noting(**dict.fromkeys(values, origin))

    def noting(self, **origins: str) -> Self:
        return replace(self, origins={**self.origins, **origins})

    def traits(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(Traits)}


@dataclass(frozen=True)
class Observed:
    """What trial runs showed."""

    outputs: tuple[TensorSpec, ...] = ()  # under the model's own names; empty if those vary
    batches: bool = False  # each row of every output depends on that row of the inputs alone
    max_rows: int | None = None  # the most that may share a batch
    is_checked: bool = True  # the trials ran on the reference engine, not on OpenVINO itself
    rows_are_alike: bool = False  # all trial rows got the same outputs, which proves nothing
    recognises_sample: bool = False  # it gives ImageNet's class for our sample photo
    # For each output, the activation that turns it into scores, and the evidence. An unlisted
    # output holds logits. None means that the evidence is ambiguous.
    scores: Mapping[str, tuple[Scores | None, str]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Facts(Traits):
    task: TaskName | None = None  # None: it follows from the labels and outputs
    recipe_problem: str = ""  # why images can't be prepared until the user states a recipe
    has_unknown_levels: bool = False  # the geometry is known, but mean and std are a guess
    has_stated_inputs: bool = False  # the user declared the inputs, so callers may send tensors
    has_classifier_head: bool = False
    has_built_in_labels: bool = False  # as in a zero-shot classifier; they can't be replaced
    observed: Observed = field(default_factory=Observed)

    def observing(self, **values: Any) -> Self:
        return replace(self, observed=replace(self.observed, **values))
