"""A photo as a small upright JPEG, to draw answers on.

Browsers can't draw HEIC or TIFF, and they ignore the orientation of some other formats.
"""

import io
from contextlib import suppress
from functools import cache

import pybase64
from PIL import Image

from pixrelay.errors import BadInputError, LimitError
from pixrelay.imaging.preprocess import Preprocessor
from pixrelay.imaging.recipe import Recipe
from pixrelay.protocol.schema import Json
from pixrelay.serving.admission import BUFFER_COPIES
from pixrelay.serving.call import Call
from pixrelay.serving.decoders import Decoders

_RECIPE = Recipe(size=(1024, 1024), mode="fit", enlarge=False)
_MEMORY = 14 * 1024 * 1024  # the pixels as planes and as Pillow holds them, twice each
_decoders = cache(Decoders)


async def preview(call: Call, payload: bytes, max_pixels: int) -> Json | None:
    """The JPEG and the upright photo's size. None for a payload that only a hook could read."""
    made: Json = {}

    def decode(memory: float) -> None:
        prepared = Preprocessor(max_pixels).prepare(payload, _RECIPE, memory)
        Image.fromarray(prepared.pixels.transpose(1, 2, 0)).save(file := io.BytesIO(), "JPEG")
        width, height = prepared.placement.upright_size
        made.update(width=width, height=height, b64=pybase64.b64encode_as_string(file.getbuffer()))

    with call.ticket.borrow() as claim, call.stage("preview"), suppress(BadInputError, LimitError):
        await call.when_there_is_room(claim.grow, _MEMORY)
        await _decoders().run(call.ticket, [decode])
    call.ticket.claim(BUFFER_COPIES * len(made.get("b64", "")))
    return made or None
