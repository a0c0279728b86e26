"""Pillow's filters, faster, by cykooz.resizer."""

import threading
from functools import lru_cache

from cykooz_resizer import CropBox, FilterType, ResizeAlg, ResizeOptions, Resizer
from PIL import Image

from pixrelay.imaging.geometry import Span

# It has no Hamming, and for `nearest` it breaks ties differently from Pillow.
_FILTERS = {
    "bilinear": ResizeAlg.convolution(FilterType.bilinear),
    "bicubic": ResizeAlg.convolution(FilterType.catmull_rom),
    "lanczos": ResizeAlg.convolution(FilterType.lanczos3),
}
_SMALL_SCRATCH = 1 << 19  # pixels of the resizer's intermediate image that a thread may keep


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.resizer = Resizer()


_per_thread = _PerThread()


def supports(x: Span, interpolation: str) -> bool:
    # When it enlarges, it takes the first and last kernels for the outermost. One with zeros
    # inside can be narrower than its neighbour, which then reads out of bounds.
    return interpolation in _FILTERS and (x.ratio >= 1 or interpolation == "bilinear")


def resize(image: Image.Image, x: Span, y: Span, interpolation: str) -> Image.Image:
    result = Image.new(image.mode, (x.length, y.length), None)
    small = max(image.height * x.length, image.width * y.length) <= _SMALL_SCRATCH
    resizer = _per_thread.resizer if small else Resizer()
    resizer.resize_pil(image, result, _options(x, y, interpolation))
    return result


@lru_cache(256)
def _options(x: Span, y: Span, interpolation: str) -> ResizeOptions:
    crop = CropBox(x.start, y.start, x.stop - x.start, y.stop - y.start)
    return ResizeOptions(_FILTERS[interpolation], crop_box=crop)
