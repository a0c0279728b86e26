"""One request's photos, which become tensors a part at a time."""

from functools import partial

from pixrelay.errors import BadInputError, PixrelayError, quoted
from pixrelay.imaging.geometry import Placement
from pixrelay.imaging.preprocess import Prepared, Preprocessor
from pixrelay.imaging.recipe import Recipe
from pixrelay.model.contract import TensorSpec
from pixrelay.protocol.request import Request
from pixrelay.serving.call import Call
from pixrelay.serving.decoders import Decoders
from pixrelay.serving.pixels import as_input, empty_batch, fill
from pixrelay.tensors import Array, JsonText


class Photos:
    def __init__(
        self,
        files: list[bytes],
        request: Request,
        name: str,
        recipe: Recipe,
        preprocessor: Preprocessor,
        decoders: Decoders,
    ) -> None:
        """`name` is the request's name for them."""
        self.count = len(files)
        self.recipe = recipe
        self.placements: dict[int, Placement] = {}
        self.crops: dict[int, bytes] = {}
        self.wants_crops = request.crops
        self._files, self._request, self._name = files, request, name
        self._preprocessor, self._decoders = preprocessor, decoders

    async def tensor(self, call: Call, start: int, stop: int, spec: TensorSpec) -> Array:
        """Of these photos, which must be one if the recipe's size varies."""
        recipe = self.recipe
        batch = empty_batch(stop - start, (0, 0) if recipe.varies else recipe.size, recipe, spec)

        def decode(index: int, memory: float) -> None:
            nonlocal batch
            pixels = self._prepared(index, memory).pixels
            if recipe.varies:
                batch = empty_batch(1, pixels.shape[1:], recipe, spec)
            fill(batch[index - start], pixels, recipe, spec)

        with call.stage("preprocess"):
            await self._decoders.run(call.ticket, [partial(decode, i) for i in range(start, stop)])
        return as_input(batch, spec)

    def _prepared(self, index: int, memory: float) -> Prepared:
        try:
            if isinstance(file := self._files[index], JsonText):
                raise BadInputError(
                    f'expected {{"b64": IMAGE}} or {{"data": TENSOR}}, got {quoted(file.decode())}'
                )
            prepared = self._preprocessor.prepare(file, self.recipe, memory)
        except PixrelayError as error:
            raise self._request.locate(error, self._name, index) from None
        self.placements[index] = prepared.placement
        if self.wants_crops:
            self.crops[index] = prepared.to_png(self.recipe)
        return prepared
