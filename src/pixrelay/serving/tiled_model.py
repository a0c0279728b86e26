"""The Servable that gives a detector its option `tile`."""

from pixrelay.protocol.request import Reply, Request, Wants
from pixrelay.serving.call import Call
from pixrelay.serving.scanning import Scan, Scanner
from pixrelay.serving.servable import Servable
from pixrelay.tasks.tiles import Tiling


class TiledModel(Servable):
    def __init__(self, detector: Servable, scanner: Scanner) -> None:
        super().__init__(detector.info, detector)
        self._detector = detector
        self._scanner = scanner

    async def predict(self, call: Call, request: Request) -> Reply:
        # The config's tiles are for photos that get answers. Tensors pass, as a transformer's do.
        has_photos = self.payload_input(request.inputs) is not None
        defaults = self.info.tiling if has_photos and request.wants is not Wants.TENSORS else {}
        if not Tiling.asked_in(options := {**defaults, **request.task_options}):
            return await self._detector.predict(call, request)
        scan = Scan(self._scanner, call, request, options)
        return await scan.run(self._detector, call)
