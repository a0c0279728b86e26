"""One image's bytes to its pixels: sniff, read the header, check limits, decode, resize.

Only decoding and resampling touch the whole image, and both release the GIL. Rotation, colour
management and padding work on the crop. Normalising is a step of its own.
"""

import io
import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pixrelay.errors import BadInputError, LimitError, PixrelayError
from pixrelay.imaging import colour, geometry, payload
from pixrelay.imaging.formats import OPENERS
from pixrelay.imaging.recipe import Recipe
from pixrelay.imaging.regions import Region
from pixrelay.imaging.resample import best_shrink, resample, sample
from pixrelay.imaging.source import Source, check_pixels

T = TypeVar("T")

_MOST_COPIED_PIXELS = 1 << 21
_ORIENTATIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Prepared(NamedTuple):
    pixels: NDArray[np.uint8]  # [channels, height, width], in the recipe's order of channels
    placement: geometry.Placement

    def to_png(self, recipe: Recipe) -> bytes:
        """What the model saw."""
        planes = self.pixels[::-1] if recipe.channels == "BGR" else self.pixels
        image = Image.fromarray(planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0))
        image.save(file := io.BytesIO(), "PNG", compress_level=1)
        return file.getvalue()


class NeedsMemoryError(Exception):
    def __init__(self, size: int) -> None:
        self.size = size


class Preprocessor:
    def __init__(self, max_pixels: int, *, is_exact: bool = False) -> None:
        """`is_exact` decodes at full size and resizes with Pillow, to match torchvision exactly."""
        self._max_pixels, self._is_exact = max_pixels, is_exact
        # The TIFF, WebP and GIF decoders check Pillow's own limit, which must not undercut ours.
        if Image.MAX_IMAGE_PIXELS is not None:
            Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, max_pixels)

    def prepare(self, data: bytes, recipe: Recipe, memory: float = math.inf) -> Prepared:
        """From an image file, or base64 text of one. Blocks.

        Raises NeedsMemoryError, before it decodes, if that would take more bytes than `memory`.
        """
        return self.read(data, partial(self._prepare, recipe=recipe, memory=memory))

    def read(self, data: bytes, work: Callable[[Source], T]) -> T:
        """Opens an image for `work`, and turns a decoder's failure into an error for the caller."""
        data, media_type = payload.image_file(data)
        name, open_source = OPENERS[media_type]
        try:
            return work(self._within_limits(open_source(data)))
        except (PixrelayError, NeedsMemoryError, KeyboardInterrupt):
            raise
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            refusal: PixrelayError = self._over_pillows_limit(name)
        except MemoryError:
            refusal = LimitError(f"no memory to decode this {name}; lower --max-pixels")
        except BaseException as error:  # Decoders raise nearly every type, and Rust may panic.
            refusal = _undecodable(name, data, error)
        # Raised outside `except`, so that it doesn't keep the decoder's frames and pixels alive.
        raise refusal

    def prepare_region(self, region: Region, recipe: Recipe) -> Prepared:
        """As `prepare` would give it for a file that held only this region. Blocks."""
        photo = region.photo
        image, correct = photo.images[recipe.background]
        stored = geometry.as_stored(region.rectangle, photo.size, photo.orientation)
        left, top, right, bottom = stored
        size = right - left, bottom - top
        orientation = photo.orientation if recipe.upright else 1
        x, y = geometry.window(size, orientation, recipe)
        # A copy keeps the pixels around the region out of the filter's reach. In a large region
        # they count for little, and the copy would take memory that nobody has claimed.
        if size != image.size and math.prod(size) <= _MOST_COPIED_PIXELS:
            image = image.crop(stored)
        else:
            x, y = x.moved(left), y.moved(top)
        is_exact = self._is_exact or region.is_exact
        image = _resized(image, x, y, orientation, recipe, is_exact=is_exact)
        return _finished(image, correct, size, photo.orientation, recipe)

    def _within_limits(self, source: Source) -> Source:
        self.check_size(*source.size)
        return source

    def _prepare(self, source: Source, recipe: Recipe, memory: float) -> Prepared:
        orientation = source.orientation if recipe.upright else 1
        x, y = geometry.window(source.size, orientation, recipe)
        may_shrink = recipe.antialias and not self._is_exact
        shrink = best_shrink(source.shrinks, x, y, recipe.interpolation) if may_shrink else 1
        if (needed := source.memory(shrink)) > memory:
            raise NeedsMemoryError(needed)
        image, correct = colour.flatten(source.decode(shrink), source.profile, recipe.background)
        size = source.size
        if shrink > 1:
            x, y = x.shrunk(shrink), y.shrunk(shrink)
        elif image.size != size:  # decoding may crop or turn
            x, y = geometry.window(size := image.size, orientation, recipe)
        image = _resized(image, x, y, orientation, recipe, is_exact=self._is_exact)
        return _finished(image, correct, size, source.orientation, recipe)

    def check_size(self, width: int, height: int) -> None:
        check_pixels(width, height, self._max_pixels)
        if max(width, height) > geometry.MAX_SIDE:
            raise LimitError(
                f"the image has {width:,} x {height:,} pixels, "
                f"over the fixed limit of {geometry.MAX_SIDE:,} a side"
            )

    def _over_pillows_limit(self, name: str) -> LimitError:
        pillows = Image.MAX_IMAGE_PIXELS
        limit = f"{self._max_pixels:,} (--max-pixels)"
        if pillows is not None and pillows < self._max_pixels:
            limit = f"{pillows:,} (PIL.Image.MAX_IMAGE_PIXELS, which a hook or model has set)"
        return LimitError(f"the {name} has more pixels than the limit of {limit}")


def _undecodable(name: str, data: bytes, error: BaseException) -> BadInputError:
    cause = "".join(filter(str.isprintable, str(error)))[:160]
    # Other types are a parser's internal errors, whose messages would mean nothing to a caller.
    explained = type(error) in (OSError, RuntimeError, SyntaxError, ValueError)
    if not explained or isinstance(error.__cause__, LookupError) or "truncated" in cause.lower():
        cause = "it is truncated or corrupt"
    return BadInputError(f"can't decode this {name}: {cause}{payload.curl_hint(data)}")


def _resized(
    image: Image.Image,
    x: geometry.Span,
    y: geometry.Span,
    orientation: int,
    recipe: Recipe,
    *,
    is_exact: bool,
) -> Image.Image:
    if recipe.antialias:
        return resample(image, x, y, recipe.interpolation, is_exact=is_exact)
    return sample(image, x, y, recipe.interpolation, is_sideways=orientation > 4)


def _finished(
    image: Image.Image,
    correct: colour.Correction | None,
    stored: tuple[int, int],
    orientation: int,
    recipe: Recipe,
) -> Prepared:
    """The steps that follow resizing. `stored` is the size before it."""
    image = correct(image) if correct else image
    if recipe.upright and orientation in _ORIENTATIONS:
        image = image.transpose(_ORIENTATIONS[orientation])
    placement = geometry.place(stored, orientation, recipe)
    return Prepared(_planes(_padded(image, placement, recipe), recipe), placement)


def _padded(image: Image.Image, placement: geometry.Placement, recipe: Recipe) -> Image.Image:
    width, height = placement.tensor
    if image.size == (width, height):
        return image
    canvas = Image.new("RGB", (width, height), recipe.background)
    centred = (width - image.width) // 2, (height - image.height) // 2
    canvas.paste(image, (0, 0) if recipe.mode == "corner" else centred)
    return canvas


def _planes(image: Image.Image, recipe: Recipe) -> NDArray[np.uint8]:
    if recipe.channels == "L" and image.mode != "L":
        image = image.convert("L")
    bands = "L" * len(recipe.channels) if image.mode == "L" else recipe.channels
    planes = b"".join([image.tobytes("raw", band) for band in bands])
    return np.frombuffer(planes, np.uint8).reshape(len(bands), image.height, image.width)


def normalise(
    pixels: NDArray[np.uint8], recipe: Recipe, out: np.ndarray | None = None
) -> np.ndarray:
    """One image's FP32 tensor. Two SIMD passes are faster than a lookup table."""
    out = np.empty(recipe.shape_at(*pixels.shape[1:]), np.float32) if out is None else out
    gain, offset = _affine(recipe.scale, recipe.mean, recipe.std)
    planes = out if recipe.layout == "CHW" else out.transpose(2, 0, 1)
    np.multiply(pixels, gain, out=planes, order="C")
    np.add(planes, offset, out=planes, order="C")
    return out


@lru_cache
def _affine(scale: float, mean: tuple[float, ...], std: tuple[float, ...]) -> np.ndarray:
    """Each channel's gain and offset."""
    terms = [(scale / s, -m / s) for m, s in zip(mean, std, strict=True)]
    return np.array(terms, np.float32).T.reshape(2, -1, 1, 1)
