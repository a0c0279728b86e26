"""Decodes each of a request's photos once, and shows it to a detector whole or in tiles.

A decoded photo is large, and is held for as long as the detector works on it. The memory for its
tiles is claimed together with it, so that a photo that has begun needn't wait for memory that
others hold while they wait for it. A tile that needs more than usual waits only as any step does.
"""

import math
from collections.abc import Awaitable, Callable, Collection
from functools import partial

from pixrelay.errors import BadInputError, LimitError, PixrelayError
from pixrelay.imaging.geometry import Placement, Rectangle
from pixrelay.imaging.recipe import Recipe
from pixrelay.imaging.regions import Colour, DecodedPhoto, Header, Region
from pixrelay.model.info import NO_REGIONS, ModelInfo
from pixrelay.process.threads import offload_if
from pixrelay.protocol import jsontext
from pixrelay.protocol.options import Options
from pixrelay.protocol.request import ANSWERS_OUTPUT, Reply, Request, Wants
from pixrelay.serving.admission import BUFFER_COPIES, OUTPUT_COPIES, Ticket
from pixrelay.serving.budget import Claim
from pixrelay.serving.call import Call
from pixrelay.serving.photos import PhotoReader, image_in
from pixrelay.serving.servable import Servable, listed_payloads
from pixrelay.serving.split import WINDOW, in_parts
from pixrelay.tasks.detection import Detection
from pixrelay.tasks.tiles import Entry, Found, Tiling, merged, merging_memory
from pixrelay.tensors import JsonText

OnBoxes = Callable[[DecodedPhoto, list[Entry]], Awaitable[None]]

_MOST_IN_A_REGION = 1000  # boxes, where tiles or classes mean that `top_k` applies only later
_BYTES_AS_OBJECTS = 8  # for each byte of a box's JSON
_SHARE_FOR_TILES = 1 / 8  # of the memory that one request may have


class Scan:
    """One request's scan. Making it checks the request, and does no work."""

    def __init__(
        self,
        reader: PhotoReader,
        call: Call,
        request: Request,
        detector: ModelInfo,
        options: Options,
        classes: Collection[int] = (),
    ) -> None:
        """With `classes`, only their boxes are kept."""
        self._reader, self._call, self._request = reader, call, request
        self._task, self._tiling = Detection(options), Tiling.asked_in(options)
        self._classes = classes
        (self._name, payloads), *others = request.inputs.items()
        if others or payloads.dtype != object:
            raise BadInputError("tiles and pipelines take only photos, as image files")
        self._files = listed_payloads(payloads, reader.max_images)
        if self._tiling or classes:
            options = {**options, "top_k": str(_MOST_IN_A_REGION)}
        self._of_region = Request({}, wants=Wants.ANSWERS, options=options, lone=True)
        self._crops: dict[int, bytes] = {}
        self._for_one = working_memory(detector)  # bytes for each tile
        fitting = call.ticket.admission.account.largest * _SHARE_FOR_TILES / self._for_one
        self._window = max(1, int(min(WINDOW, fitting))) if self._tiling else 1  # tiles at once

    async def run(
        self, detector: Servable, step: Call, on_boxes: OnBoxes | None = None, *also_for: Recipe
    ) -> Reply:
        """`on_boxes` is called while each photo is held, to cut crops by the recipes `also_for`."""
        assert detector.info.recipe
        backgrounds = {recipe.background for recipe in (detector.info.recipe, *also_for)}
        headers = await self._headers(backgrounds)
        if self._tiling:
            tiles = sum(self._tiling.count(header.size) for header in headers)
            self.count("tiles", tiles, "Each whole photo counts as one. Give a larger tile")

        async def scan(index: int, _: int) -> list[Entry]:
            size = headers[index].memory + self._window * self._for_one
            decode = partial(self._decode, self._files[index], backgrounds)
            try:
                async with self._reader.decoders.holding(self._call.ticket, size, decode) as photo:
                    boxes = await self._boxes(detector, step, index, photo)
                    if on_boxes:
                        await on_boxes(photo, boxes)
                    return boxes
            except (BadInputError, LimitError) as error:
                raise self._request.locate(error, self._name, index) from None

        # One photo's tiles keep the detector busy, and a second photo would only take memory.
        answers = await in_parts(len(self._files), 1, scan, WINDOW // self._window)
        reply = Reply(detector.info, answers=answers, crops=self._crops)
        # For a hook. No one tensor stands for the photo, so the photo is its own.
        reply.placements = {at: Placement.of_tensor(*h.size) for at, h in enumerate(headers)}
        return detector.one_answer_if_bare(self._request, reply)

    def count(self, kind: str, more: int, advice: str) -> None:
        """Counts tiles or crops on the call, since a hook makes a scan of each photo."""
        count = self._call.regions[kind] = self._call.regions.get(kind, 0) + more
        if count > (most := self._reader.max_images):
            raise LimitError(
                f"the request needs {count} {kind} so far; the limit is {most} (--max-images). "
                f"{advice}"
            )

    def _decode(self, file: bytes, backgrounds: set[Colour]) -> DecodedPhoto:
        decode = partial(DecodedPhoto.of, backgrounds=backgrounds)
        with self._call.stage("preprocess"):
            return self._reader.preprocessor.read(file, decode)

    async def _headers(self, backgrounds: set[Colour]) -> list[Header]:
        header_of = partial(Header.of, backgrounds=backgrounds)
        headers: list[Header] = []

        def read(index: int, _: float) -> None:
            try:
                file = image_in(self._files[index])
                headers.append(self._reader.preprocessor.read(file, header_of))
            except PixrelayError as error:
                raise self._request.locate(error, self._name, index) from None

        reads = [partial(read, index) for index in range(len(self._files))]
        await self._reader.decoders.run(self._call.ticket, reads)
        return headers

    async def _boxes(
        self, detector: Servable, step: Call, index: int, photo: DecodedPhoto
    ) -> list[Entry]:
        admission, for_one, window = step.ticket.admission, self._for_one, self._window

        async def look(rectangle: Rectangle) -> list[Entry]:
            # A box that one level tips over the threshold changes what its neighbours merge into.
            region = Region(photo, rectangle, is_exact=rectangle != photo.whole)
            shows_crop = self._request.crops and rectangle == photo.whole
            request = self._of_region._replace(crops=shows_crop)
            ticket = Ticket(admission, prepaid=for_one)
            try:
                call = step.step(step.model, step.asked_version, ticket)
                reply = await detector.predict_pictures(call, [region], request)
            finally:
                ticket.reset_to(0)
            if shows_crop:
                self._call.ticket.claim(BUFFER_COPIES * len(reply.crops[0]))
                self._crops[index] = reply.crops[0]
            return self._kept(reply.answers[0])

        task = self._task
        if not self._tiling:
            return (await look(photo.whole))[: task.top_k]
        tiles = self._tiling.rectangles(photo.size)
        seen = await in_parts(len(tiles), 1, lambda at, _: look(tiles[at]), window)
        by_tile = zip(tiles, seen, strict=True)
        found = [Found(entry, tile) for tile, entries in by_tile for entry in entries]
        # The tiles have ended, so their memory is free for this.
        with Claim(admission.account, window * for_one) as claim, self._call.stage("postprocess"):
            claim.grow(merging_memory(found))
            return await offload_if(True, merged, found, photo.size, task.threshold, task.top_k)

    def _kept(self, answer: list[Entry] | JsonText) -> list[Entry]:
        text = answer if isinstance(answer, JsonText) else jsontext.dumps(answer)
        self._call.ticket.claim(_BYTES_AS_OBJECTS * len(text))
        entries: list[Entry] = jsontext.plain(text)
        return [each for each in entries if not self._classes or each["index"] in self._classes]


def uses_tiles(info: ModelInfo, request: Request, options: Options) -> bool:
    """Whether the options ask for tiles. Raises BadInputError if the request can't have them."""
    if info.has_custom_io and "tile" not in options:  # `overlap` alone may be the hook's own
        return False
    if info.task != "detection" or not Tiling.asked_in(options):
        return False
    if not info.takes_regions:
        raise BadInputError(f"tile: {info.name} {NO_REGIONS}")
    if request.wants is Wants.TENSORS and info.has_custom_io:
        raise BadInputError("tile: the model's hook reads raw outputs, and tiles have none")
    if request.wants is Wants.TENSORS or request.names_a_tensor:
        raise BadInputError(f"tiles give no tensors; ask for the output {ANSWERS_OUTPUT} alone")
    return True


def working_memory(detector: ModelInfo) -> int:
    """What a detector claims for one tile: its tensor, its outputs, and its boxes."""
    assert detector.recipe
    tensor = 4 * math.prod(detector.recipe.shape)
    # An output with a free size counts as much as the tensor, which is about right for a YOLO.
    outputs = sum(
        max(4 * abs(math.prod(spec.shape)), tensor if -1 in spec.shape[1:] else 0)
        for spec in detector.outputs
    )
    boxes = Detection.usual_memory(detector, _MOST_IN_A_REGION, outputs)
    return BUFFER_COPIES * tensor + OUTPUT_COPIES * outputs + boxes
