"""One request's photos, which become tensors a part at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from pixrelay.errors import BadInputError, PixrelayError, quoted
from pixrelay.imaging.preprocess import Prepared, Preprocessor
from pixrelay.imaging.recipe import Recipe
from pixrelay.imaging.regions import Region
from pixrelay.model.contract import TensorSpec
from pixrelay.model.info import ModelInfo
from pixrelay.protocol.request import Reply, Request
from pixrelay.serving.call import Call
from pixrelay.serving.decoders import Decoders
from pixrelay.serving.pixels import as_input, empty_batch, fill
from pixrelay.settings import ServerSettings
from pixrelay.tensors import Array, JsonText

Picture = bytes | Region | Prepared  # a caller's file, a tile, or a pipeline's crop


class PhotoReader:
    """What a service's models share to decode photos."""

    def __init__(self, settings: ServerSettings) -> None:
        self.max_images = settings.max_images
        self.decoders = Decoders()
        self.preprocessor = Preprocessor(settings.max_pixels)
        self._exact_preprocessor = Preprocessor(settings.max_pixels, is_exact=True)

    def preprocessor_for(self, info: ModelInfo) -> Preprocessor:
        # These models' logits are cosines times about 100, so rounding a pixel by one level can
        # move a score by 0.01.
        has_towers = info.text_tower or info.has_built_in_labels
        return self._exact_preprocessor if has_towers else self.preprocessor


@dataclass(slots=True)
class Photos:
    files: Sequence[Picture]
    request: Request
    input_name: str
    recipe: Recipe
    preprocessor: Preprocessor
    decoders: Decoders
    reply: Reply  # gets each photo's placement, and its crop if the request wants that

    async def tensor(self, call: Call, start: int, stop: int, spec: TensorSpec) -> Array:
        """The photos in this range as a batch. If the recipe's size varies, ask for one only."""
        recipe = self.recipe
        batch = empty_batch(stop - start, (0, 0) if recipe.varies else recipe.size, recipe, spec)

        def decode(index: int, memory: float) -> None:
            nonlocal batch
            pixels = self._prepared(index, memory).pixels
            if recipe.varies:
                batch = empty_batch(1, pixels.shape[1:], recipe, spec)
            fill(batch[index - start], pixels, recipe, spec)

        with call.stage("preprocess"):
            await self.decoders.run(call.ticket, [partial(decode, i) for i in range(start, stop)])
        return as_input(batch, spec)

    def _prepared(self, index: int, memory: float) -> Prepared:
        try:
            match self.files[index]:
                case bytes() as file:
                    prepared = self.preprocessor.prepare(image_in(file), self.recipe, memory)
                case Region() as region:
                    prepared = self.preprocessor.prepare_region(region, self.recipe)
                case Prepared() as crop:
                    prepared = crop
        except PixrelayError as error:
            raise self.request.locate(error, self.input_name, index) from None
        self.reply.placements[index] = prepared.placement
        if self.request.crops:
            self.reply.crops[index] = prepared.to_png(self.recipe)
        return prepared


def image_in(payload: bytes) -> bytes:
    """Refuses an instance of v1 that is other JSON, before it could be taken for base64."""
    if isinstance(payload, JsonText):
        raise BadInputError(
            f'expected {{"b64": IMAGE}} or {{"data": TENSOR}}, got {quoted(payload.decode())}'
        )
    return payload
