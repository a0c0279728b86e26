"""KServe's v1 inference route."""

from itertools import islice

import pybase64
from starlette.responses import Response
from starlette.routing import Route

from pixrelay.fronts.http.exchange import HttpExchange
from pixrelay.fronts.outputs import requested_outputs
from pixrelay.protocol import jsontext, v1
from pixrelay.protocol.multipart import uploaded_files
from pixrelay.protocol.options import switch_of
from pixrelay.protocol.request import Instances, Reply, Request, Wants, top_k_of
from pixrelay.serving.previews import preview
from pixrelay.serving.servable import Servable
from pixrelay.tensors import JsonText, bytes_tensor


class V1(HttpExchange):
    protocol = "v1"
    _wants_previews = False

    async def decode(self, body: bytes, model: Servable) -> Request:
        query = self.options(model.info, "crops", "previews")
        top_k_of(query)  # a bad one is refused whatever the model
        # A file is one input, unless a hook makes several of it.
        needs_several = len(model.info.inputs) > 1 and not model.info.has_custom_io
        if jsontext.looks_like_json(body) or needs_several:
            request = await model.read(self.call, Instances(body), query)
        else:
            with self.call.stage("parse"):
                parts = await self.parts(body)
                inputs = {"input-0": bytes_tensor(uploaded_files(parts) if parts else [body])}
            request = Request(inputs, wants=Wants.ANSWERS, options=query)
        if request.options and switch_of(request.options, "crops"):
            request = request._replace(crops=True)
        self._wants_previews = bool(query) and switch_of(query, "previews")
        return request.with_private_headers(self.call.headers)

    async def encode(self, request: Request, reply: Reply) -> Response:
        if reply.answers is None or request.wants is not Wants.ANSWERS:
            rows = v1.rows_of(requested_outputs(request, reply))
            return await self.json({"predictions": rows})
        match reply.answers:
            case [JsonText() as one] if file := await self.file(one, reply.info, unasked=False):
                return file
        document = {"predictions": reply.answers}
        if request.crops:
            # A hook may hand on only some of the images.
            crops = sorted(reply.crops.items()) if len(reply.crops) == len(reply.answers) else ()
            document["crops"] = [pybase64.b64encode_as_string(png) for _, png in crops]
        if self._wants_previews:
            payloads = (p for a in request.inputs.values() if a.dtype == object for p in a.flat)
            most = self.plane.settings.max_pixels
            photos = islice(payloads, len(reply.answers))
            document["previews"] = [await preview(self.call, each, most) for each in photos]
        return await self.json(document)


ROUTES = [
    Route(f"/v1/models/{model}:predict", V1, methods=["POST"])
    for model in ("{name}", "{name}/versions/{version}")
]
