"""The Servable that gives a detector its option `tile`."""

from pixrelay.protocol.request import Reply, Request, Wants
from pixrelay.serving.call import Call
from pixrelay.serving.photos import PhotoReader
from pixrelay.serving.scanning import Scan, uses_tiles
from pixrelay.serving.servable import Servable


class TiledModel(Servable):
    def __init__(self, detector: Servable, reader: PhotoReader) -> None:
        super().__init__(detector.info, detector)
        self._detector = detector
        self._reader = reader

    async def predict(self, call: Call, request: Request) -> Reply:
        # The config's tiles are for payloads that get answers, also if a hook has made tensors of
        # them. A caller's or a transformer's tensors pass.
        is_from_hook = request.lone and request.wants is Wants.ANSWERS_AS_TENSOR
        has_payloads = is_from_hook or self.payload_input(request.inputs) is not None
        defaults = self.info.tiling if has_payloads and request.wants is not Wants.TENSORS else {}
        # A hook may read an option of that name itself.
        asked = request.task_options if self.info.has_custom_io else request.options
        if uses_tiles(self.info, request, options := {**defaults, **asked}):
            scan = Scan(self._reader, call, request, self.info, options)
            return await scan.run(self._detector, call)
        return await self._detector.predict(call, request)
