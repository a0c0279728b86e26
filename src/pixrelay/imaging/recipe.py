"""How a model wants its images. A recipe is data, so the predictor can publish it."""

from typing import Literal

from pydantic import BaseModel, ConfigDict


class Recipe(BaseModel):
    """The defaults are ImageNet's: bilinear to 256, the centre 224, ImageNet's mean and std."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    size: tuple[int, int] = (224, 224)
    mode: Literal["crop", "squash", "pad"] = "crop"
    resize: int | tuple[int, int] | None = None
    interpolation: Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"] = (
        "bilinear"
    )
    channels: Literal["RGB", "BGR", "L"] = "RGB"
    layout: Literal["CHW", "HWC"] = "CHW"
    scale: float = 1 / 255
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    background: tuple[int, int, int] = (255, 255, 255)
    upright: bool = True

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of one image's tensor."""
        depth = len(self.channels)
        return (depth, *self.size) if self.layout == "CHW" else (*self.size, depth)
