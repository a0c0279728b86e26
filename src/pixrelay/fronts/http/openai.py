"""OpenAI's route for embeddings. Its body names the model, so `receive` parses it."""

from starlette.responses import Response
from starlette.routing import Route

from pixrelay.errors import BadInputError, PixrelayError, UnavailableError
from pixrelay.fronts.http.exchange import HttpExchange, error_response
from pixrelay.model.info import ModelInfo
from pixrelay.process.threads import LARGE_TEXT, MANY_NUMBERS, offload_if
from pixrelay.protocol import openai
from pixrelay.protocol.options import CANDIDATE_LABELS
from pixrelay.protocol.request import Reply, Request, Wants
from pixrelay.protocol.vectors import located_in
from pixrelay.serving.servable import Servable


class OpenAi(HttpExchange):
    protocol = "openai"
    _asked: openai.Embeddings | None = None

    async def receive(self) -> tuple[str, str, bytes]:
        body = await self.body()
        with self.call.stage("parse"):
            self._asked = await offload_if(len(body) > LARGE_TEXT, openai.decode_request, body)
        return self._asked.model or await self._only_model(), self._asked.version, body

    async def _only_model(self) -> str:
        """Infinity and vLLM need no name either."""
        match await self.plane.registry.names(self.call.headers):
            case [name]:
                return name
            case []:
                raise UnavailableError("no model is loaded yet; retry soon")
        raise BadInputError("model: name one of the models that GET /v1/models lists")

    async def decode(self, body: bytes, model: Servable) -> Request:
        asked = self._asked
        assert asked
        _check_embeds(model.info)
        options = {**asked.options, **self.options(model.info)}
        if CANDIDATE_LABELS in options and model.info.text_tower:
            raise BadInputError(
                f"{CANDIDATE_LABELS}: this route gives only vectors; "
                f"send them to /models/{model.info.name}"
            )
        with self.call.stage("parse"):
            inputs = await offload_if(len(body) > LARGE_TEXT, asked.inputs)
        asked.strings.clear()  # they are a second copy, kept while the request waits in a queue
        return Request(inputs, wants=Wants.ANSWERS, options=options)

    async def encode(self, request: Request, reply: Reply) -> Response:
        assert self._asked
        _check_embeds(reply.info)  # the predictor's model may have been replaced meanwhile
        heavy = (
            reply.info.has_custom_io or len(reply.answers) * len(reply.answers[0]) > MANY_NUMBERS
        )
        body = await offload_if(heavy, openai.encode_response, self._asked, reply)
        return Response(body, media_type="application/json")

    def encode_error(self, error: PixrelayError) -> Response:
        located = located_in(self._asked.list_name if self._asked else None, error)
        return error_response(located, error=openai.error_object(located))


def _check_embeds(info: ModelInfo) -> None:
    if info.pipeline:
        raise BadInputError(
            f"{info.name} is a pipeline, and this route has no place for its boxes; "
            f"send photos to /v1/models/{info.name}:predict"
        )
    if info.task != "embedding":
        raise BadInputError(
            f"{info.name} gives no embeddings, as its task is {info.task}; "
            "serve it with --task embedding"
        )


ROUTES = [Route(path, OpenAi, methods=["POST"]) for path in ("/v1/embeddings", "/embeddings")]
