"""One request's photos, which become tensors a part at a time."""

from dataclasses import dataclass
from functools import partial

from pixrelay.errors import BadInputError, PixrelayError, quoted
from pixrelay.imaging.preprocess import Prepared, Preprocessor
from pixrelay.imaging.recipe import Recipe
from pixrelay.model.contract import TensorSpec
from pixrelay.protocol.request import Reply, Request
from pixrelay.serving.call import Call
from pixrelay.serving.decoders import Decoders
from pixrelay.serving.pixels import as_input, empty_batch, fill
from pixrelay.tensors import Array, JsonText


@dataclass(slots=True)
class Photos:
    files: list[bytes]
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
            if isinstance(file := self.files[index], JsonText):
                raise BadInputError(
                    f'expected {{"b64": IMAGE}} or {{"data": TENSOR}}, got {quoted(file.decode())}'
                )
            prepared = self.preprocessor.prepare(file, self.recipe, memory)
        except PixrelayError as error:
            raise self.request.locate(error, self.input_name, index) from None
        self.reply.placements[index] = prepared.placement
        if self.request.crops:
            self.reply.crops[index] = prepared.to_png(self.recipe)
        return prepared
