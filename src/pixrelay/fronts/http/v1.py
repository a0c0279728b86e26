"""KServe's v1 inference route."""

import pybase64
from starlette.responses import Response
from starlette.routing import Route

from pixrelay.fronts.http.exchange import HttpExchange
from pixrelay.fronts.outputs import requested_outputs
from pixrelay.model.info import ModelInfo
from pixrelay.protocol import jsontext, v1
from pixrelay.protocol.multipart import uploaded_files
from pixrelay.protocol.options import switch_of
from pixrelay.protocol.request import Instances, Reply, Request, Wants, top_k_of
from pixrelay.tensors import JsonText, Tensors, bytes_tensor


class V1(HttpExchange):
    protocol = "v1"

    async def decode(self, body: bytes, info: ModelInfo) -> Request:
        top_k_of(self.query)  # a bad one is refused whatever the model
        inputs: Instances | Tensors = Instances(body)
        # A file is one input, unless a hook makes several of it.
        if not jsontext.looks_like_json(body) and (len(info.inputs) < 2 or info.hooked):
            with self.call.stage("parse"):
                parts = await self.parts(body)
                inputs = {"input-0": bytes_tensor(uploaded_files(parts) if parts else [body])}
        request = Request(inputs, wants=Wants.ANSWERS, options=self.query)
        return request.with_private_headers(self.call.headers)

    async def encode(self, request: Request, reply: Reply) -> Response:
        if reply.answers is None or request.wants is not Wants.ANSWERS:
            rows = v1.rows_of(requested_outputs(request, reply))
            return await self.json({"predictions": rows})
        match reply.answers:
            case [JsonText() as one] if file := await self.file(one, reply.info, unasked=False):
                return file
        document = {"predictions": reply.answers}
        if request.options and switch_of(request.options, "crops"):
            # A hook may hand on only some of the images.
            crops = sorted(reply.crops.items()) if len(reply.crops) == len(reply.answers) else ()
            document["crops"] = [pybase64.b64encode_as_string(png) for _, png in crops]
        return await self.json(document)


ROUTES = [
    Route(f"/v1/models/{model}:predict", V1, methods=["POST"])
    for model in ("{name}", "{name}/versions/{version}")
]
