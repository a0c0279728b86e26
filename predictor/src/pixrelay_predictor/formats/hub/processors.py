"""Derives a recipe from a Hugging Face image processor, and checks that their tensors match."""

import io
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from transformers.image_processing_base import ImageProcessingMixin

# Some releases put a dummy under the top-level name whenever an optional backend is missing.
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from pixrelay.errors import first_line
from pixrelay.imaging.preprocess import Preprocessor, normalise
from pixrelay.imaging.recipe import Recipe
from pixrelay.settings import ServerSettings
from pixrelay_predictor.analysis.photos import trial_photos

_PILLOW_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
_ALLOWED_LEVELS = 1  # of 255, on average: two libraries' resampling rounds differently


def processor_in(folder: Path) -> Any:
    """Instantiates the processor, as its class has defaults that its file leaves out."""
    load: Any = AutoImageProcessor.from_pretrained
    return load(folder, local_files_only=True, trust_remote_code=False)


def recipe_of(folder: Path, depth: int) -> tuple[Recipe, str]:
    """The nearest recipe, and how the processor departs from it, if it does."""
    processor = processor_in(folder)
    about, name = processor.to_dict(), type(processor).__name__
    geometry = _geometry(about, name)
    nearest = Recipe.model_validate(_levels(about, depth) | (geometry or {}))
    if nearest.mode == "corner":
        nearest = nearest.updated({"background": _level_of_zero(nearest)})
    if own_code := _own_code(folder):  # transformers would silently use a built-in class instead
        return nearest, f"its image processor is {own_code}, code that pixrelay doesn't run"
    if geometry is None:  # its normalisation still applies at a size that the user states
        return nearest, f"its {name} gives no fixed size"
    left, problem = [*_candidates(nearest)], ""
    for picture in _pictures(nearest):
        try:
            theirs = processor(picture, return_tensors="pt")["pixel_values"].float().numpy()
        except Exception as error:
            return nearest, f"its {name} fails on a plain photo ({first_line(error)})"
        picture.save(file := io.BytesIO(), "PNG", compress_level=0)
        departures = {recipe: _departure(recipe, file.getvalue(), theirs) for recipe in left}
        problem = departures.get(nearest, problem)
        if not (left := [recipe for recipe in left if not departures[recipe]]):
            return nearest, f"no recipe matches its {name}, which {problem}"
    return left[0], ""


def _own_code(folder: Path) -> str | None:
    said, _ = ImageProcessingMixin.get_image_processor_dict(folder, local_files_only=True)
    classes = said.get("auto_map") or {}
    own = classes.get("AutoImageProcessor") or classes.get("AutoFeatureExtractor")
    return str(own) if own else None


def _candidates(nearest: Recipe) -> Iterator[Recipe]:
    """A processor's settings don't say whether it antialiases, nor always whether it pads."""
    for recipe in (nearest, nearest.updated({"mode": "pad", "background": 0})):
        yield recipe
        if recipe.interpolation in ("bilinear", "bicubic"):
            yield recipe.updated({"antialias": False})


def _level_of_zero(recipe: Recipe) -> list[int]:
    """transformers pads with zeros after it has normalised."""
    levels = [min(255, max(0, round(mean / recipe.scale))) for mean in recipe.mean]
    return levels[::-1] if recipe.channels == "BGR" else levels


def _pictures(recipe: Recipe) -> Iterator[Image.Image]:
    mode = "L" if recipe.channels == "L" else "RGB"
    photo, mosaic, portrait = (Image.open(io.BytesIO(f)).convert(mode) for f in trial_photos())
    yield from (photo, portrait, photo.reduce(5))  # some don't enlarge
    yield ImageOps.expand(photo, 64, "white")  # some cut margins off
    # Only a picture that shrinks to half its size or less shows whether it was antialiased.
    repeats = math.ceil(2 * max(recipe.size) / mosaic.width)
    pixels = np.asarray(mosaic)
    yield Image.fromarray(np.tile(pixels, (repeats, repeats, 1)[: pixels.ndim]))


def _departure(recipe: Recipe, file: bytes, theirs: Any) -> str:
    pixels, placement = Preprocessor(ServerSettings.max_pixels).prepare(file, recipe)
    photo = "a photo of {} x {}".format(*placement.size)
    if theirs.shape != (1, *(ours := normalise(pixels, recipe)).shape):
        shape = theirs.shape[1:] if len(theirs) == 1 else theirs.shape  # or it makes several tiles
        return f"makes {list(shape)} of {photo}"
    gap = np.abs(ours - theirs[0]).mean((1, 2))
    if not (levels := np.mean(gap * recipe.std) / recipe.scale) < _ALLOWED_LEVELS:
        return f"is {levels:.1f} levels of 255 from the nearest on {photo}"
    return ""


def _levels(about: dict[str, Any], depth: int) -> dict[str, Any]:
    normalizes = about.get("do_normalize")
    mean = _per_channel(about["image_mean"] if normalizes else 0, depth)
    std = _per_channel(about["image_std"] if normalizes else 1, depth)
    if about.get("rescale_offset"):  # EfficientNet's processor subtracts 1 after scaling
        mean = [value + 1 for value in mean]
    if about.get("include_top"):  # and then divides by the deviation a second time
        std = [a * b for a, b in zip(std, _per_channel(about["image_std"], depth), strict=True)]
    colours = "BGR" if about.get("do_flip_channel_order") else "RGB"
    return {
        "rounding": "down",
        "interpolation": _PILLOW_FILTERS[int(about.get("resample", 2))],
        "channels": "L" if depth == 1 else colours,
        "scale": about.get("rescale_factor", 1 / 255) if about.get("do_rescale") else 1,
        "mean": mean,
        "std": std,
    }


def _geometry(about: dict[str, Any], processor: str) -> dict[str, Any] | None:
    size, crop = about.get("size") or {}, about.get("crop_size") or {}
    edge, share = size.get("shortest_edge"), about.get("crop_pct")
    exact = (size["height"], size["width"]) if size.get("height") else None
    if size.get("max_height"):
        box = size["max_height"], size["max_width"]
        if about.get("do_pad") and (padded := about.get("pad_size")):
            return {"mode": "corner", "size": (padded["height"], padded["width"]), "resize": box}
        return {"mode": "fit", "size": box} if box[0] == box[1] else None
    if edge and (longest := size.get("longest_edge")) and not about.get("do_center_crop"):
        multiple = 16 if processor.startswith("Yolos") else 1
        return {"mode": "fit", "size": (edge, longest), "rounding": "even", "multiple": multiple}
    if processor.startswith("ConvNext") and edge:  # also ResNet's: crops below 384, else squashes
        if edge >= 384:
            return {"size": (edge, edge), "mode": "squash"}
        return {"size": (edge, edge), "resize": int(edge / (share or 0.875))}
    if processor.startswith("Perceiver") and exact and crop:  # its crop_size is the size before it
        return {"size": exact, "resize": crop["height"]}
    if edge and processor.startswith("Levit"):
        edge = int(edge * 256 / 224)
    elif edge and share:
        edge = int(edge / share)
    if about.get("do_center_crop") and crop.get("height") and (edge or exact):
        cropped: dict[str, Any] = {"size": (crop["height"], crop["width"]), "resize": edge or exact}
        pads = (edge or size["height"]) < crop["height"]  # it fills a larger crop with black
        return cropped | ({"background": (0, 0, 0)} if pads else {})
    return {"size": exact, "mode": "squash"} if exact else None


def _per_channel(value: Any, depth: int) -> list[float]:
    return list(value)[:depth] if isinstance(value, list | tuple) else [value] * depth
