"""How a model wants its images. A recipe is data, so the predictor can publish it."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

CROP_RATIO = 0.875

_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_ALIASES = {"linear": "bilinear", "cubic": "bicubic"}
_ALIASES |= dict.fromkeys(("GRAY", "GREY", "GRAYSCALE", "GREYSCALE"), "L")

_Side = Annotated[int, Field(gt=0, le=16384)]
_Level = Annotated[int, Field(ge=0, le=255)]
_Positive = Annotated[float, Field(gt=0)]


class Recipe(BaseModel):
    """The defaults are ImageNet's: bilinear to 256, the centre 224, ImageNet's mean and std.

    An image is scaled as `mode` and `resize` say, cut or padded to `size` about its centre, and
    each level becomes `(level * scale - mean) / std`. Pairs are (height, width). `mean` and `std`
    are in the order of `channels`; `background` is always RGB.

    The mode `fit` neither cuts nor pads, so each image has a size of its own: the largest that
    fits in `size`, turned either way. The mode `corner` pads only at the bottom and right.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    size: tuple[_Side, _Side] = (224, 224)
    mode: Literal["crop", "squash", "pad", "corner", "fit"] = "crop"
    resize: _Side | tuple[_Side, _Side] | None = None
    # For a crop's offset, torchvision and timm round halves to even, and Hugging Face rounds down.
    # For a fit's sides, Hugging Face rounds the shorter, and torchvision's detectors floor both.
    rounding: Literal["even", "down"] = "even"
    interpolation: Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"] = (
        "bilinear"
    )
    channels: Literal["RGB", "BGR", "L"] = "RGB"
    layout: Literal["CHW", "HWC"] = "CHW"
    scale: _Positive = 1 / 255
    # Left empty, these become ImageNet's in the order of `channels`.
    mean: tuple[float, ...] = Field(default=(), validate_default=True)
    std: tuple[_Positive, ...] = Field(default=(), validate_default=True)
    background: tuple[_Level, _Level, _Level] = (255, 255, 255)
    upright: bool = True
    antialias: bool = True
    enlarge: bool = True  # whether a fit scales a small image up
    multiple: _Side = 1  # a fit's sides are rounded down to a multiple of this

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of one image's tensor. If that varies, of the largest."""
        return self.shape_at(*self.size)

    @property
    def free_shape(self) -> tuple[int, int, int]:
        """The same, with -1 for a size that varies."""
        return self.shape_at(-1, -1) if self.varies else self.shape

    @property
    def sample_shape(self) -> tuple[int, int, int]:
        """A shape that this recipe can produce, for trial runs. If sizes vary, a small one."""
        sides = (math.ceil(side / self.multiple) * self.multiple for side in (256, 320))
        return self.shape_at(*sides) if self.varies else self.shape

    @property
    def varies(self) -> bool:
        return self.mode == "fit"

    def shape_at(self, height: int, width: int) -> tuple[int, int, int]:
        depth = len(self.channels)
        return (depth, height, width) if self.layout == "CHW" else (height, width, depth)

    def sides_in(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The height and width in the shape of one image's tensor, or of a batch."""
        return shape[-2:] if self.layout == "CHW" else shape[-3:-1]

    def updated(self, overrides: Mapping[str, Any]) -> Self:
        """This recipe with some fields replaced, and the fields that depend on them adjusted."""
        kept = {"channels": self.channels, "mode": self.mode}
        asked = type(self).model_validate(kept | dict(overrides))
        fields = self.model_dump()
        fields["resize"] = self._resize_for(asked.size) if "size" in overrides else self.resize
        if "mode" in overrides and asked.mode != self.mode:
            fields |= {"resize": None, "enlarge": True, "multiple": 1}
        if "interpolation" in overrides and asked.interpolation != "bilinear":
            fields["antialias"] = True
        fields["mean"] = _rechannel(self.mean, self.channels, asked.channels)
        fields["std"] = _rechannel(self.std, self.channels, asked.channels)
        return type(self).model_validate(fields | dict(overrides))

    def _resize_for(self, size: tuple[int, int]) -> int | tuple[int, int] | None:
        """The `resize` that keeps this recipe's crop ratio at another size."""
        if self.resize is None:
            return None
        if isinstance(self.resize, int):
            side = min if self.mode == "crop" else max
            return max(1, self.resize * side(size) // side(self.size))
        height, width = (
            max(1, resize * new // old)
            for resize, new, old in zip(self.resize, size, self.size, strict=True)
        )
        return height, width

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        if self.varies and self.resize:
            raise ValueError("mode fit takes no resize; size is its shorter and longer side")
        if not self.varies and not (self.enlarge and self.multiple == 1):
            raise ValueError("enlarge and multiple need mode fit")
        if not self.antialias and self.interpolation not in ("bilinear", "bicubic"):
            raise ValueError("antialias can be false only with bilinear or bicubic interpolation")
        return self

    @field_validator("size", "resize", "background", mode="before")
    @classmethod
    def _spread(cls, value: object, info: ValidationInfo) -> object:
        if isinstance(value, bool):
            raise ValueError(f"expected a number, got {str(value).lower()}")
        if isinstance(value, list | tuple) and len(value) == 1:
            value = value[0]  # torchvision writes its sizes as [224]
        if isinstance(value, int | float | str) and info.field_name != "resize":
            return (value,) * (2 if info.field_name == "size" else 3)
        return value

    @field_validator("mode", "rounding", "interpolation", "channels", "layout", mode="before")
    @classmethod
    def _respell(cls, value: object, info: ValidationInfo) -> object:
        if not isinstance(value, str):
            return value
        word = value.upper() if info.field_name in ("channels", "layout") else value.lower()
        return _ALIASES.get(word, word)

    @field_validator("mean", "std", mode="before")
    @classmethod
    def _listed(cls, value: object) -> object:
        return (value,) if isinstance(value, int | float | str) else value

    @field_validator("mean", "std")
    @classmethod
    def _one_per_channel(cls, values: tuple[float, ...], info: ValidationInfo) -> tuple[float, ...]:
        channels = info.data.get("channels", "RGB")
        imagenet = _IMAGENET[str(info.field_name)]
        if len(values) == len(channels):
            return values
        if values in ((), imagenet):
            return _rechannel(imagenet, "RGB", channels)
        if len(values) in (1, 3) and len(set(values)) == 1:
            return values[:1] * len(channels)
        expected = "one value" if channels == "L" else "one value or three"
        raise ValueError(f"channels {channels} takes {expected}, got {len(values)}")


def _rechannel(values: tuple[float, ...], old: str, new: str) -> tuple[float, ...]:
    """Per-channel statistics, carried over to other channels."""
    if new == old:
        return values
    if new == "L":
        return (round(sum(values) / len(values), 6),)
    return values * 3 if old == "L" else values[::-1]
