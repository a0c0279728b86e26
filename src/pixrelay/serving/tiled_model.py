"""The rule for a detector's option `tile`, and the Servable that applies it."""

from pixrelay.errors import BadInputError
from pixrelay.model.info import NO_REGIONS, ModelInfo
from pixrelay.protocol.options import Options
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
        # The config's tiles are for payloads that get answers, also if a hook has made tensors of
        # them. A caller's or a transformer's tensors pass.
        is_from_hook = request.lone and request.wants is Wants.ANSWERS_AS_TENSOR
        has_payloads = is_from_hook or self.payload_input(request.inputs) is not None
        defaults = self.info.tiling if has_payloads and request.wants is not Wants.TENSORS else {}
        # A hook may read an option of that name itself.
        asked = request.task_options if self.info.has_custom_io else request.options
        if uses_tiles(self.info, request, options := {**defaults, **asked}):
            scan = Scan(self._scanner, call, request, self.info, options)
            return await scan.run(self._detector, call)
        return await self._detector.predict(call, request)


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
