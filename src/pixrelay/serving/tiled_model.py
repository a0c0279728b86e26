"""The Servable that gives a detector its option `tile`."""

from pixrelay.errors import BadInputError
from pixrelay.model.info import NO_REGIONS
from pixrelay.protocol.request import ANSWERS_OUTPUT, Reply, Request, Wants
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
        # A hook may read an option of that name itself.
        asked = request.task_options if self.info.has_custom_io else request.options
        if not Tiling.asked_in(options := {**defaults, **asked}):
            return await self._detector.predict(call, request)
        if not self.info.takes_regions:
            raise BadInputError(f"tile: {self.info.name} {NO_REGIONS}")
        if request.names_a_tensor or request.wants is Wants.TENSORS:
            raise BadInputError(f"tiles give no tensors; ask for the output {ANSWERS_OUTPUT} alone")
        scan = Scan(self._scanner, call, request, options)
        return await scan.run(self._detector, call)
