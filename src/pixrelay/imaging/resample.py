"""Resizing of a window, with the same filters as Pillow and so as torchvision."""

from functools import lru_cache

from PIL import Image, ImageTransform

from pixrelay.imaging.geometry import Span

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


def sample(image: Image.Image, x: Span, y: Span) -> Image.Image:
    """Bilinear with no antialiasing, as in OpenCV and torch: four pixels make each new one."""
    box = x.start, y.start, x.stop, y.stop
    extent = ImageTransform.ExtentTransform(box)
    return image.transform((x.length, y.length), extent, resample=Image.Resampling.BILINEAR)


def resample(image: Image.Image, x: Span, y: Span, interpolation: str) -> Image.Image:
    if max(x.ratio, y.ratio) > _MAX_RATIO and interpolation != "nearest":
        across, down = (max(1, int(2 * span.ratio / _MAX_RATIO)) for span in (x, y))
        image, x, y = image.reduce((across, down)), x.shrunk(across), y.shrunk(down)
    size = x.length, y.length
    # When it enlarges, the SIMD resizer takes the first and last kernels for the outermost. One
    # with zeros inside can be narrower than its neighbour, which then reads out of bounds.
    if interpolation not in _SIMD_FILTERS or (x.ratio < 1 and interpolation != "bilinear"):
        box = x.start, y.start, x.stop, y.stop
        return image.resize(size, Image.Resampling[interpolation.upper()], box)
    result = Image.new(image.mode, size, None)
    Resizer().resize_pil(image, result, _simd_options(x, y, interpolation))
    return result


@lru_cache(256)
def _simd_options(x: Span, y: Span, interpolation: str) -> "ResizeOptions":
    crop = CropBox(x.start, y.start, x.stop - x.start, y.stop - y.start)
    return ResizeOptions(_SIMD_FILTERS[interpolation], crop_box=crop)
