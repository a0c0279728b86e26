"""Resizing of a window, with the same filters as Pillow and so as torchvision."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from PIL import Image

from pixrelay.imaging.geometry import Span
from pixrelay.tensors import Array

try:
    from cykooz_resizer import CropBox, FilterType, ResizeAlg, ResizeOptions, Resizer
except ImportError:  # it has no wheels for Linux on Arm
    _SIMD_FILTERS = {}
else:  # Pillow does the rest: this resizer has no Hamming, and breaks ties its own way.
    _SIMD_FILTERS = {
        "bilinear": ResizeAlg.convolution(FilterType.bilinear),
        "bicubic": ResizeAlg.convolution(FilterType.catmull_rom),
        "lanczos": ResizeAlg.convolution(FilterType.lanczos3),
    }

# A JPEG is decoded at reduced size only if this many pixels per side remain for each of the
# tensor's. At 2, detailed photos are off by more than 1/255.
_MIN_RATIO = 2.9
# Past this ratio, kernels and the intermediate image grow large: average blocks first.
_MAX_RATIO = 64
_CUBIC = -0.75  # the kernel's parameter in OpenCV and torch; Pillow has others
_ONE = 1 << 11
_BANDS = _ROWS_AT_ONCE = 32
_PIXELS_AT_ONCE = 1 << 19
_MOST_WIDENED_ROWS = 4096


@lru_cache(256)
def best_shrink(shrinks: tuple[int, ...], x: Span, y: Span, interpolation: str) -> int:
    """The largest downscale during decoding that barely changes the result."""
    if interpolation in ("nearest", "box"):  # These keep detail that a shrink would blur.
        return 1
    spare = min(x.ratio, y.ratio) / _MIN_RATIO
    return max((shrink for shrink in shrinks if shrink <= spare), default=1)


def sample(
    image: Image.Image, x: Span, y: Span, interpolation: str, *, is_sideways: bool = False
) -> Image.Image:
    """With no antialiasing, as in OpenCV and torch: 4 or 16 pixels make each new one."""
    if interpolation == "bicubic":
        return _sample_bicubic(image, x, y)
    if x.ratio == y.ratio == 1:
        return resample(image, x, y, "nearest")
    return _sample_bilinear(image, x, y, is_sideways)


def _sample_bilinear(image: Image.Image, x: Span, y: Span, is_sideways: bool) -> Image.Image:
    """It rounds as OpenCV's fixed-point arithmetic does, so YOLO gets its own library's pixels.

    OpenCV begins along the upright rows, which are the columns of an image that lies sideways.
    """
    (columns, across), (rows, down) = _linear_taps(x), _linear_taps(y)
    depth = len(image.getbands())
    columns, rows = columns.clip(0, image.width - 1), rows.clip(0, image.height - 1)
    left, right = int(columns.min()), int(columns.max()) + 1
    columns = ((columns - left)[..., None] * depth + range(depth)).reshape(2, -1)
    across = across.repeat(depth, axis=1)
    # Each new row needs at most three copied ones. A very wide image gets fewer at once.
    fitting = max(2, _PIXELS_AT_ONCE // (right - left)) / min(y.ratio, 3)
    at_once = int(np.clip(fitting, 1, _ROWS_AT_ONCE))
    result = np.empty((y.length, x.length * depth), np.uint8)
    for start in range(0, y.length, at_once):
        band = slice(start, start + at_once)
        needed, places = np.unique(rows[:, band], return_inverse=True)
        pixels = _rows_of(image, needed, left, right)
        sides, places = [pixels.take(each, axis=1) for each in columns], places.reshape(2, -1)
        weights = down[:, band, np.newaxis]
        if is_sideways:
            lines = [_first_pass(side.take(places, axis=0), weights) for side in sides]
            result[band] = _second_pass(lines, across)
        else:
            result[band] = _second_pass(_first_pass(sides, across).take(places, axis=0), weights)
    return Image.frombytes(image.mode, (x.length, y.length), result)


def _first_pass(pair: Sequence[Array] | Array, weights: Array) -> Array:
    lines: Array = pair[0] * weights[0]
    lines += pair[1] * weights[1]
    lines >>= 4
    return lines


def _second_pass(pair: Sequence[Array] | Array, weights: Array) -> Array:
    levels: Array = ((pair[0] * weights[0] >> 16) + (pair[1] * weights[1] >> 16) + 2) >> 2
    return levels


def _linear_taps(span: Span) -> tuple[Array, Array]:
    """The two pixels that make each new one, and their weights out of `_ONE`."""
    centres = (span.start + (np.arange(span.length) + 0.5) * span.ratio - 0.5).astype(np.float32)
    first, beyond = np.divmod(centres, 1)
    weights = np.rint(_ONE * np.stack([1 - beyond, beyond])).astype(np.int32)
    return np.stack([first, first + 1]).astype(int), weights


def _rows_of(image: Image.Image, rows: Array, left: int, right: int) -> Array:
    """Only these rows are copied, since a large photo has many that are never sampled."""
    runs = np.split(rows, np.flatnonzero(np.diff(rows) > 2) + 1)
    spans = [(int(run[0]), int(run[-1]) + 1) for run in runs]
    data = b"".join(image.crop((left, top, right, stop)).tobytes() for top, stop in spans)
    copied = np.concatenate([np.arange(*span) for span in spans])
    pixels = np.frombuffer(data, np.uint8).reshape(len(copied), -1)
    return pixels if len(copied) == len(rows) else pixels[copied.searchsorted(rows)]


def _sample_bicubic(image: Image.Image, x: Span, y: Span) -> Image.Image:
    """Band by band, since an array of the whole image would be a second copy of it."""
    (columns, across), (rows, down) = _cubic_taps(x, image.width), _cubic_taps(y, image.height)
    bands = []
    for band in np.array_split(np.arange(y.length), min(y.length, _BANDS)):
        top, bottom = rows[band].min(), rows[band].max() + 1
        pixels = np.asarray(image.crop((0, top, image.width, bottom)))
        taps = pixels[rows[band] - top].take(columns, axis=2)
        lines = np.einsum("yi,yixj...->yxj...", down[band], taps)
        levels = np.einsum("xj,yxj...->yx...", across, lines)
        bands.append(np.rint(levels).clip(0, 255).astype(np.uint8))
    return Image.frombytes(image.mode, (x.length, y.length), np.concatenate(bands).tobytes())


def _cubic_taps(span: Span, side: int) -> tuple[Array, Array]:
    """The four pixels that make each new one, and their weights."""
    centres = span.start + (np.arange(span.length)[:, np.newaxis] + 0.5) * span.ratio - 0.5
    taps = np.floor(centres) + np.arange(-1, 3)
    far = np.abs(taps - centres)
    inner = ((_CUBIC + 2) * far - _CUBIC - 3) * far**2 + 1
    outer = _CUBIC * (((far - 5) * far + 8) * far - 4)
    return taps.clip(0, side - 1).astype(int), np.where(far <= 1, inner, outer).astype(np.float32)


def resample(
    image: Image.Image, x: Span, y: Span, interpolation: str, *, is_exact: bool = False
) -> Image.Image:
    """Each pass rounds. With `is_exact`, the horizontal one comes first, as in torchvision."""
    if max(x.ratio, y.ratio) > _MAX_RATIO and interpolation != "nearest":
        across, down = (max(1, int(2 * span.ratio / _MAX_RATIO)) for span in (x, y))
        image, x, y = image.reduce((across, down)), x.shrunk(across), y.shrunk(down)
    size = x.length, y.length
    if is_exact and (x.ratio >= 1 or image.height <= _MOST_WIDENED_ROWS):
        box = x.start, 0.0, x.stop, float(image.height)
        image = image.resize((x.length, image.height), Image.Resampling[interpolation.upper()], box)
        x = x._replace(start=0, stop=x.length)
    # When upscaling, the SIMD resizer assumes that the first and last kernels reach furthest. A
    # kernel with zero weights can be narrower than its neighbour, which then reads out of bounds.
    if (
        is_exact
        or interpolation not in _SIMD_FILTERS
        or (x.ratio < 1 and interpolation != "bilinear")
    ):
        box = x.start, y.start, x.stop, y.stop
        return image.resize(size, Image.Resampling[interpolation.upper()], box)
    result = Image.new(image.mode, size, None)
    Resizer().resize_pil(image, result, _simd_options(x, y, interpolation))
    return result


@lru_cache(256)
def _simd_options(x: Span, y: Span, interpolation: str) -> "ResizeOptions":
    crop = CropBox(x.start, y.start, x.stop - x.start, y.stop - y.start)
    return ResizeOptions(_SIMD_FILTERS[interpolation], crop_box=crop)
