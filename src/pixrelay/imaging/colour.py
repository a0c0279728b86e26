"""From any colour mode, depth and profile to opaque 8-bit sRGB or grey."""

import io
import itertools
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from PIL import Image

Correction = Callable[[Image.Image], Image.Image]

MAX_PROFILE_BYTES = 4 * 2**20
# Models are trained on photos whose ICC profiles were ignored. So a profile is applied only if it
# visibly matters: if it moves this share of the pixels by more than this many levels.
_VISIBLE_SHARE, _VISIBLE_LEVELS = 0.02, 10
_STRIP_PIXELS = 1 << 20
_GREY_MODES = {"1", "L", "LA", "La"}
_BYTES_BY_MODE = {"1": 2, "L": 1, "P": 6, "RGB": 4, "LA": 9, "RGBA": 9}
_MOST_BYTES = 17  # through RGBA and a profile, or through floats


def flatten(
    image: Image.Image, profile: bytes | None, background: tuple[int, int, int]
) -> tuple[Image.Image, Correction | None]:
    """An opaque image that can be resized, and the colour correction still to be applied.

    Colour management is slow, so where possible it is deferred until the image is small.
    """
    if image.mode[0] in "IF":
        image = _to_eight_bits(image)
    if image.mode == "CMYK" and (correct := _correction(profile, "CMYK")):
        return image, correct
    mode = "L" if image.mode in _GREY_MODES else "RGB"
    correct = None if image.mode == "LAB" else _correction(profile, mode)
    if not image.has_transparency_data:
        return _convert(image, mode), correct

    image = _convert(image, f"{mode}A")
    if _is_opaque(image):
        return image.convert(mode), correct
    # The background is sRGB already, so the profile must be applied before compositing.
    colours = correct(image.convert(mode)) if correct else image
    canvas = Image.new("RGB", image.size, background)
    canvas.paste(colours, mask=image)
    return canvas, None


def _is_opaque(image: Image.Image) -> bool:
    """A strip at a time, since these calls keep the GIL."""
    width, height = image.size
    rows = max(1, _STRIP_PIXELS // width)
    strips = (image.crop((0, y, width, min(y + rows, height))) for y in range(0, height, rows))
    return all(strip.getchannel("A").getextrema() == (255, 255) for strip in strips)


def bytes_to_flatten(image: Image.Image, profile: bytes | None) -> int:
    """The peak bytes per pixel, including the image itself."""
    has_more_steps = "transparency" in image.info or (profile and image.has_transparency_data)
    return _MOST_BYTES if has_more_steps else _BYTES_BY_MODE.get(image.mode, _MOST_BYTES)


def _convert(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scales deep grey, which Pillow's own conversion would clip to white."""
    samples = np.asarray(image)
    if image.mode == "I" and not image.info.get("signed"):
        samples = samples.view(np.uint32)
    levels = samples.astype(np.float32)
    if image.mode.startswith("I;16"):
        black, white = 0.0, 2.0 ** image.info.get("bits", 16) - 1
    else:
        black, white = _guess_range(levels)
    with np.errstate(all="ignore"):
        levels -= black
        levels *= 255 / (white - black)
    np.nan_to_num(levels, copy=False).clip(0, 255, out=levels)
    grey = np.rint(levels, out=levels).astype(np.uint8)
    result = Image.fromarray(~grey if image.info.get("white_is_zero") else grey)
    if (key := image.info.get("transparency")) is not None:
        result.putalpha(Image.fromarray(samples != key))
    return result


def _guess_range(levels: np.ndarray) -> tuple[float, float]:
    """Float, signed and 32-bit files don't say what white is: take the usual range that fits."""
    finite = np.isfinite(levels)
    low, high = (float(extreme(levels, where=finite, initial=0)) for extreme in (np.min, np.max))
    for white in (1.0, 255.0, 65535.0):
        # Sharpening and resampling leave floats a little outside their range.
        if low >= -0.25 * high and high <= 1.25 * white:
            return 0.0, white
    return low, high


def _correction(profile: bytes | None, mode: str) -> Correction | None:
    if not profile or len(profile) > MAX_PROFILE_BYTES:
        return None
    return _build_correction(profile, mode)


@lru_cache(maxsize=16)
def _build_correction(profile: bytes, mode: str) -> Correction | None:
    """None for a profile that is broken, is for other channels, or makes no visible difference."""
    from PIL import ImageCms

    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ValueError, ImageCms.PyCMSError):
        return None

    def correct(image: Image.Image) -> Image.Image:
        if mode == "CMYK" or shows(image.resize((32, 32), Image.Resampling.NEAREST)):
            return transform.apply(image)
        return image

    def shows(sample: Image.Image) -> bool:
        moved = np.asarray(transform.apply(sample), np.int16) - np.asarray(sample.convert("RGB"))
        return bool((np.abs(moved).max(axis=2) > _VISIBLE_LEVELS).mean() > _VISIBLE_SHARE)

    # Recognise the many variants of sRGB by their effect, since their names are unreliable.
    steps = (0, 24, 64, 128, 192, 255)
    colours = bytes(itertools.chain(*itertools.product(steps, repeat=len(mode))))
    gamut = Image.frombytes(mode, (len(colours) // len(mode), 1), colours)
    return correct if mode == "CMYK" or shows(gamut) else None
