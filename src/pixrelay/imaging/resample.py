"""Resizing of a window, with the same filters as Pillow and so as torchvision."""

from functools import lru_cache

from PIL import Image

from pixrelay.imaging.geometry import Span

try:
    from pixrelay.imaging import simd_resize
except ImportError:  # cykooz.resizer has no wheels for Linux on Arm
    simd_resize = None  # type: ignore[assignment]

# A JPEG is decoded smaller only while this many of its pixels remain for each of the tensor's.
# At 2, detailed photos are off by more than 1/255.
_MIN_RATIO = 2.9
# Past this ratio, kernels and the intermediate image grow large: average blocks first.
_MAX_RATIO = 64


@lru_cache(256)
def best_shrink(shrinks: tuple[int, ...], x: Span, y: Span, interpolation: str) -> int:
    """The largest of a decoder's shrinks that leaves the result as it would be without."""
    if interpolation in ("nearest", "box"):  # These keep detail that a shrink would blur.
        return 1
    spare = min(x.ratio, y.ratio) / _MIN_RATIO
    return max((shrink for shrink in shrinks if shrink <= spare), default=1)


def resample(image: Image.Image, x: Span, y: Span, interpolation: str) -> Image.Image:
    if max(x.ratio, y.ratio) > _MAX_RATIO and interpolation != "nearest":
        across, down = (max(1, int(2 * span.ratio / _MAX_RATIO)) for span in (x, y))
        image, x, y = image.reduce((across, down)), x.shrunk(across), y.shrunk(down)
    if simd_resize is not None and simd_resize.supports(x, interpolation):
        return simd_resize.resize(image, x, y, interpolation)
    box = x.start, y.start, x.stop, y.stop
    return image.resize((x.length, y.length), Image.Resampling[interpolation.upper()], box)
