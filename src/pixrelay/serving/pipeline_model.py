"""The Servable of a pipeline: it detects, cuts each box out, and asks a second model about it.

The two models are leased one after the other, so a request never holds one while it waits for the
other to load. Crops are cut to the second model's size while the photo is in memory, and a whole
request's crops then go to that model together.

A hook hands on one photo at a time. So `PipelineModel` chooses the two versions outside the hook,
once for a request, and makes the `Steps` that use them inside it.
"""

import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from pixrelay.errors import BadInputError, NotFoundError, StaleModelError, UnavailableError
from pixrelay.imaging.geometry import EDGES, Rectangle
from pixrelay.imaging.preprocess import Prepared
from pixrelay.imaging.regions import DecodedPhoto, Region
from pixrelay.model.info import ModelInfo
from pixrelay.process.threads import offload_if, stop_if_abandoned
from pixrelay.protocol.headers import FINGERPRINT
from pixrelay.protocol.options import Options
from pixrelay.protocol.request import Body, Instances, Reply, Request, Wants
from pixrelay.protocol.v1 import Decoded
from pixrelay.resolver.pipelines import ANSWER_KEYS, Member, kept_classes, with_members
from pixrelay.serving.call import Call
from pixrelay.serving.members import Models, members_of
from pixrelay.serving.photos import PhotoReader
from pixrelay.serving.scanning import Scan
from pixrelay.serving.servable import Servable
from pixrelay.tasks import parameters_of
from pixrelay.tasks.tiles import Entry

_MAX_ATTEMPTS = 12  # old and new pods may alternate behind one address
_FOR_CROPS = Request({}, wants=Wants.ANSWERS, lone=True)


class PipelineModel(Servable):
    def __init__(self, steps_with: Callable[..., Servable], models: Models) -> None:
        """`steps_with` takes the two members, and gives their `Steps` inside any hook."""
        self._parser = steps_with()  # a request is parsed before its members are chosen
        super().__init__(self._parser.info, self._parser)
        self._steps_with = steps_with
        self._models = models

    async def parse(self, call: Call, text: Instances | Body) -> Decoded:
        return await self._parser.parse(call, text)

    async def predict(self, call: Call, request: Request) -> Reply:
        """Starts again if one of the models is replaced meanwhile, so no answer mixes versions."""
        # A caller that sends a fingerprint has prepared for the versions that the metadata gives.
        draws = FINGERPRINT not in call.headers
        for _ in range(_MAX_ATTEMPTS):
            members = await members_of(self.info, self._models, call.headers, draws=draws)
            call.route_to(info := with_members(self.info, *members))
            with suppress(StaleModelError):
                return replace(await self._steps_with(*members).predict(call, request), info=info)
        raise UnavailableError("the pipeline's models are being replaced; retry soon")


class Steps(Servable):
    def __init__(
        self, info: ModelInfo, members: tuple[Member, ...], models: Models, reader: PhotoReader
    ) -> None:
        assert info.pipeline
        super().__init__(info, None)
        self._pipeline = info.pipeline
        self._members = members
        self._models = models
        self._reader = reader

    async def predict(self, call: Call, request: Request) -> Reply:
        detector, second = self._members
        recipe, preprocessor = second.info.recipe, self._reader.preprocessor_for(second.info)
        assert recipe
        await self._check_options(call, request.options, second)
        options = {**detector.info.tiling, **self.info.tiling, **request.options}
        classes = kept_classes(self._pipeline, detector.info)
        scan = Scan(self._reader, call, request, detector.info, options, classes)
        entries: list[Entry] = []
        crops: list[Prepared] = []

        def cut(photo: DecodedPhoto, entry: Entry) -> Prepared:
            stop_if_abandoned()
            rectangle = _widened(entry, self._pipeline.margin, photo.size)
            return preprocessor.prepare_region(Region(photo, rectangle), recipe)

        async def cut_all(photo: DecodedPhoto, boxes: list[Entry]) -> None:
            scan.count("crops", len(boxes), "Lower top_k, raise threshold, or send fewer photos")
            claim.grow(len(boxes) * math.prod(recipe.shape))
            with call.stage("preprocess"):
                crops.extend(await offload_if(bool(boxes), lambda: [cut(photo, b) for b in boxes]))
            entries.extend(boxes)

        with call.ticket.borrow() as claim:
            async with self._leased(call, detector) as (model, step):
                model.check_room()
                reply = await scan.run(model, step, cut_all, recipe)
            if crops:
                async with self._leased(call, second) as (model, step):
                    answers = (await model.predict_pictures(step, crops, _FOR_CROPS)).answers
                for entry, answer in zip(entries, answers, strict=True):
                    entry[ANSWER_KEYS[second.info.task]] = answer
        return reply

    async def _check_options(self, call: Call, options: Options, second: Member) -> None:
        """Refuses the second model's options, which its answers would seem to have followed."""
        await self.task_for(call, options)
        ours, theirs = ({p["name"] for p in parameters_of(m)} for m in (self.info, second.info))
        if (unread := options.keys() & (theirs - ours)) and not self.info.has_custom_io:
            raise BadInputError(
                f"{min(unread)}: a pipeline's options apply to its boxes, "
                f"and never reach {second.info.name}"
            )

    @asynccontextmanager
    async def _leased(self, call: Call, member: Member) -> AsyncIterator[tuple[Servable, Call]]:
        """Raises StaleModelError if the model is no longer the one that was described."""
        name, version = member.info.name, member.version
        try:
            with await self._models.lease(name, version, call.headers) as model:
                if model.info.fingerprint != member.info.fingerprint:
                    raise StaleModelError(f"{member} has been replaced")
                yield model, call.step(name, version, call.ticket)
        except NotFoundError:
            raise StaleModelError(f"{member} has gone") from None


def _widened(entry: Entry, margin: float, size: tuple[int, int]) -> Rectangle:
    """The box with its margin, rounded as Pillow's `crop` does, and at least one pixel wide."""

    def span(low: float, high: float, length: int) -> tuple[int, int]:
        extra = margin * (high - low)
        start = min(max(0, round(low - extra)), length - 1)
        return start, min(max(start + 1, round(high + extra)), length)

    xmin, ymin, xmax, ymax = (entry["box"][edge] for edge in EDGES)
    (left, right), (top, bottom) = span(xmin, xmax, size[0]), span(ymin, ymax, size[1])
    return left, top, right, bottom
