"""Two operations for which Pillow has no public API."""

import struct

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, _imaging


def view(pixels: NDArray[np.uint8]) -> Image.Image:
    """An L or RGB image that shares the memory of an array of one or four bytes a pixel."""
    height, width, depth = pixels.shape
    mode = "L" if depth == 1 else "RGB"
    # This is `Image.frombuffer`, which copies for RGB because it expects three bytes a pixel.
    # That copy would add an eighth to a photo's preprocessing.
    mapped = _imaging.map_buffer(pixels, (width, height), "raw", 0, (mode, width * depth, 1))
    return Image.new(mode, (0, 0))._new(mapped)


def load(image: ImageFile.ImageFile) -> Image.Image:
    """Decodes, and raises EOFError for a short file even under `LOAD_TRUNCATED_IMAGES`."""
    # AVIF and WebP swap `fp` while loading.
    read = getattr(image, "load_read", None) or (lambda size: image.fp and image.fp.read(size))

    def read_or_raise(size: int) -> bytes:
        try:
            if block := read(size):
                return bytes(block)
        except (IndexError, struct.error):
            pass
        raise EOFError

    vars(image)["load_read"] = read_or_raise
    try:
        image.load()
    finally:
        # The cycle would keep the pixels alive until the next collection.
        del vars(image)["load_read"]
    # The SIMD resizer trusts `size` when it reads the pixels' memory.
    if image.im.size != image.size:
        raise ValueError("its headers disagree about its size")
    return image
