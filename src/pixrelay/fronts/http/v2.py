"""The Open Inference Protocol's inference route, with Triton's extensions."""

import math
import zlib
from contextlib import suppress

from starlette.responses import Response
from starlette.routing import Route

from pixrelay.fronts.http.exchange import HttpExchange
from pixrelay.fronts.outputs import encoded_v2
from pixrelay.imaging.payload import media_type
from pixrelay.model.info import ModelInfo
from pixrelay.process.threads import LARGE_BINARY, LARGE_TEXT, MANY_NUMBERS, offload_if
from pixrelay.protocol import jsontext, v2
from pixrelay.protocol.headers import JSON_LENGTH
from pixrelay.protocol.multipart import uploaded_files
from pixrelay.protocol.request import Reply, Request
from pixrelay.serving.admission import drop_json
from pixrelay.serving.servable import Servable
from pixrelay.tensors import DTYPES, bytes_tensor

_WINDOW_BITS = {"gzip": zlib.MAX_WBITS + 16, "deflate": zlib.MAX_WBITS}


class V2(HttpExchange):
    protocol = "v2"

    def text_of(self, body: bytes) -> bytes:
        with suppress(KeyError, ValueError):  # `decode` refuses a bad length
            return body[: int(self.call.headers[JSON_LENGTH])]
        return body

    async def decode(self, body: bytes, model: Servable) -> Request:
        with self.call.stage("parse"):
            request = await self._decode(body, model.info)
        if query := self.options(model.info):
            request = request._replace(options={**request.options, **query})
        return request.with_private_headers(self.call.headers).with_named_answers(model.info)

    async def _decode(self, body: bytes, info: ModelInfo) -> Request:
        json_length = self.call.headers.get(JSON_LENGTH)
        if json_length == "0":
            if (info.has_custom_io or media_type(body)) and not _is_one_row(body, info):
                return Request({"image": bytes_tensor([body])}, binary=True)
            return v2.decode_raw_request(body, info.inputs)
        if json_length is not None:
            heavy = len(body) > (LARGE_BINARY if len(json_length) < 5 else LARGE_TEXT)
            return await offload_if(heavy, v2.decode_request, body, json_length)
        if parts := await self.parts(body):
            return Request({"image": bytes_tensor(uploaded_files(parts))})
        if body and not jsontext.looks_like_json(body) and (info.takes_photos or media_type(body)):
            return Request({"image": bytes_tensor([body])})
        request = await offload_if(len(body) > LARGE_TEXT, v2.decode_request, body, None)
        drop_json(self.call.ticket, body, request.inputs)
        return request

    async def encode(self, request: Request, reply: Reply) -> Response:
        body, json_length = await encoded_v2(v2.encode_response, request, reply, self.call)
        headers = {"content-type": "application/json"}
        if json_length is not None:
            headers = {"content-type": "application/octet-stream", JSON_LENGTH: str(json_length)}
        # Most libraries offer several encodings by default, so compress only if exactly one is
        # named.
        if (coding := self.call.headers.get("accept-encoding", "").lower()) in _WINDOW_BITS:
            heavy = len(body) > MANY_NUMBERS
            body = await offload_if(heavy, zlib.compress, body, 1, _WINDOW_BITS[coding])
            headers["content-encoding"] = coding
        return Response(body, headers=headers)


def _is_one_row(body: bytes, info: ModelInfo) -> bool:
    """A tensor's first bytes may happen to be an image's signature."""
    return any(
        len(body) == abs(math.prod(spec.shape)) * DTYPES[spec.dtype].itemsize
        for spec in info.inputs
    )


ROUTES = [
    Route(f"/v2/models/{model}/infer", V2, methods=["POST"])
    for model in ("{name}", "{name}/versions/{version}")
]
