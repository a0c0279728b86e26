"""KServe's v1 protocol and the Open Inference Protocol, over a pool of HTTP connections."""

import ssl
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import quote

import aiohttp
from yarl import URL

from pixrelay import errors
from pixrelay.client.connection import Connection, Inference, Target, reading_reply, unreachable
from pixrelay.model.contract import TensorSpec
from pixrelay.process.threads import LARGE_BINARY, LARGE_TEXT, MANY_NUMBERS, offload_if
from pixrelay.protocol import jsontext, v1, v2
from pixrelay.protocol.headers import JSON_LENGTH, TIMEOUT, Headers
from pixrelay.protocol.repository import Action, Index
from pixrelay.tensors import Tensors, byte_total, element_total

_JSON = {"content-type": "application/json"}
_ANSWERS = (TensorSpec("BYTES", [-1], name="answers"),)
# What a server answers when it lacks an optional route.
_UNSUPPORTED = (errors.NotFoundError, errors.BadInputError, errors.ModelError)


class RestConnection(Connection):
    def __init__(self, target: Target) -> None:
        self._base = f"http{'s' if target.tls else ''}://{target.address}{target.prefix}"
        self._server_name = target.host if target.tls else None
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0,
                keepalive_timeout=4,  # under uvicorn's default, so that we close first
                ssl=ssl.create_default_context(cafile=target.ca) if target.tls else False,
            ),
            headers={"host": target.authority, "accept-encoding": "identity"},
            cookie_jar=aiohttp.DummyCookieJar(),  # one caller's cookies must not reach another's
        )

    async def names(self, headers: Headers) -> list[str] | None:
        with suppress(*_UNSUPPORTED):
            listing = await self._json("GET", "/v1/models", headers)
            with reading_reply():
                return [str(name) for name in listing["models"]]
        with suppress(*_UNSUPPORTED, errors.UnauthenticatedError):  # Triton may restrict its index
            index = await self.index(headers)
            with reading_reply():
                return list(dict.fromkeys(str(model["name"]) for model in index))
        return None

    async def metadata(self, model: str, version: str, headers: Headers) -> dict[str, Any]:
        """v1 has no metadata, but most of its servers also speak v2."""
        if version:
            return await self._metadata(model, version, headers)
        with suppress(*_UNSUPPORTED):
            return await self._metadata(model, "", headers)
        await self._check_has(model, headers)
        with suppress(*_UNSUPPORTED):  # the model may have arrived between those two calls
            return await self._metadata(model, "", headers)
        return {"name": model}

    async def server_metadata(self, headers: Headers) -> dict[str, Any]:
        server = await self._json("GET", "/v2", headers)
        with reading_reply():
            return {**server}

    async def check_ready(self, model: str, version: str, headers: Headers) -> None:
        await self._request("GET", f"{_path('v2', model, version)}/ready", headers)

    async def index(self, headers: Headers, *, ready_only: bool = False) -> Index:
        body = b'{"ready": true}' if ready_only else b"{}"
        index = await self._json("POST", "/v2/repository/index", {**headers, **_JSON}, body)
        with reading_reply():
            return [{**entry} for entry in index]

    async def control(self, action: Action, model: str, headers: Headers) -> None:
        path = f"{_path('v2/repository', model, '')}/{action}"
        await self._request("POST", path, {**headers, **_JSON}, b"{}", self.LOAD_TIMEOUT)

    @abstractmethod
    async def _check_has(self, model: str, headers: Headers) -> None: ...

    async def close(self) -> None:
        await self._session.close()

    async def _is_ok(self, path: str) -> bool:
        """Health is judged by status alone: Triton sends no body, and 400 for not ready."""
        try:
            await self._request("GET", path, {})
        except (errors.UnreachableError, errors.NotFoundError, errors.DeadlineError):
            raise
        except errors.PixrelayError as error:
            return isinstance(error, errors.UnauthenticatedError)  # up, and only wants a key
        return True

    async def _metadata(self, model: str, version: str, headers: Headers) -> dict[str, Any]:
        path = _path("v2", model, version)
        metadata = await self._json("GET", path, headers, timeout=self.describe_timeout)
        with reading_reply():
            return {"name": model, **metadata}

    async def _json(
        self,
        method: str,
        path: str,
        headers: Headers,
        body: bytes | None = None,
        timeout: float = Connection.METADATA_TIMEOUT,
    ) -> Any:
        reply, _ = await self._request(method, path, headers, body, timeout)
        with reading_reply():
            return jsontext.loads(reply, arrays=False)

    async def _request(
        self,
        method: str,
        path: str,
        headers: Headers,
        body: bytes | AsyncIterator[bytes] | None = None,
        timeout: float = Connection.METADATA_TIMEOUT,
        claim: Callable[[int], None] | None = None,
    ) -> tuple[bytes, Mapping[str, str]]:
        if self._session.closed:
            raise unreachable("it was closed")
        if timeout <= 0:  # aiohttp would take that for no limit
            raise errors.DeadlineError("the deadline passed before the request was sent")
        try:
            async with self._session.request(
                method,
                URL(self._base + path, encoded=True),
                data=body,
                headers={**headers, TIMEOUT: f"{timeout:.3f}"},
                timeout=aiohttp.ClientTimeout(total=timeout, sock_connect=self.CONNECT_TIMEOUT),
                server_hostname=self._server_name,
                allow_redirects=False,
            ) as response:
                reply = await (_claimed(response, claim) if claim else response.read())
        except aiohttp.ClientError as error:
            raise unreachable(errors.first_line(error)) from None
        except TimeoutError:
            raise errors.DeadlineError(f"no answer within {timeout:.3g} s") from None
        if response.status != 200:
            message = _message(reply, response.status)
            named = errors.from_reply_headers(response.headers, message)
            raise named or errors.from_http_status(response.status, message)
        return reply, response.headers


class V1Connection(RestConnection):
    async def ready(self) -> bool:
        try:
            return await self._is_ok("/v2/health/ready")
        except errors.NotFoundError:  # v1 has no server-wide probe; a 404 shows it is up
            return True

    async def _check_has(self, model: str, headers: Headers) -> None:
        await self._request("GET", _path("v1", model, ""), headers)

    async def infer(self, sent: Inference, timeout: float) -> Tensors:
        text = [
            await offload_if(
                _is_much_text(sent.inputs), v1.encode_request, sent.inputs, sent.parameters
            )
        ]
        headers = {**sent.all_headers, **_JSON, "content-length": str(len(text[0]))}

        async def body() -> AsyncIterator[bytes]:
            yield text.pop()  # frees megabytes while the answer is awaited

        path = f"{_path('v1', sent.model, sent.version)}:predict"
        reply, _ = await self._request("POST", path, headers, body(), timeout, sent.claim)
        outputs = _ANSWERS if sent.wants_answers else sent.outputs
        with reading_reply():
            return await offload_if(len(reply) > LARGE_TEXT, v1.decode_response, reply, outputs)


class V2Connection(RestConnection):
    _binary: bool | None = None
    _binary_is_a_guess = False
    _is_kserve = False

    async def ready(self) -> bool:
        try:
            return await self._is_ok("/v2/health/ready")
        except errors.NotFoundError:
            raise unreachable("the server has no v2 routes") from None

    async def _check_has(self, model: str, headers: Headers) -> None:
        try:
            await self._request("GET", f"{_path('v2', model, '')}/ready", headers)
        except errors.BadInputError:  # Triton's status for a model that it lacks
            raise errors.NotFoundError(f"no model named {errors.quoted(model)}") from None

    async def infer(self, sent: Inference, timeout: float) -> Tensors:
        send, inputs = partial(self._infer, sent, timeout), sent.inputs
        as_binary = await self.is_binary(sent.headers)
        # KServe reads binary BYTES as UTF-8, so a file must go as base64.
        if not as_binary or (self._is_kserve and any(a.dtype == object for a in inputs.values())):
            return await send(as_binary=False)
        guessed = self._binary_is_a_guess
        try:
            result = await send(as_binary=True)
        except (errors.BadInputError, errors.ModelError):
            if not guessed:
                raise
            result = await send(as_binary=False)
            self._binary = False
        self._binary_is_a_guess = False
        return result

    async def _infer(self, sent: Inference, timeout: float, *, as_binary: bool) -> Tensors:
        path, inputs = f"{_path('v2', sent.model, sent.version)}/infer", sent.inputs
        heavy = byte_total(inputs) > LARGE_BINARY if as_binary else _is_much_text(inputs)
        encode = partial(v2.encode_request, inputs, sent.parameters, as_binary=as_binary)
        body, length = await offload_if(heavy, encode)
        framing = _JSON
        if length is not None:
            framing = {"content-type": "application/octet-stream", JSON_LENGTH: str(length)}
        headers = sent.all_headers | framing
        reply, received = await self._request("POST", path, headers, body, timeout, sent.claim)
        json_length = received.get(JSON_LENGTH)
        with reading_reply():
            heavy = len(reply) > (LARGE_BINARY if json_length else LARGE_TEXT)
            return await offload_if(heavy, v2.decode_response, reply, json_length)

    async def is_binary(self, headers: Headers) -> bool:
        if self._binary is None:
            try:
                server = await self.server_metadata(headers)
                with reading_reply():
                    listed = "binary_tensor_data" in (server.get("extensions") or ())
                    # KServe's newer releases take binary tensors without saying so.
                    self._is_kserve = server.get("name") == "kserve"
                    self._binary_is_a_guess = self._is_kserve and not listed
                    self._binary = listed or self._binary_is_a_guess
            except _UNSUPPORTED:
                self._binary = False
        return self._binary


async def _claimed(response: aiohttp.ClientResponse, claim: Callable[[int], None]) -> bytes:
    chunks = []
    async for chunk in response.content.iter_any():
        claim(2 * len(chunk))  # the chunk, and its copy in the joined reply
        chunks.append(chunk)
    reply = b"".join(chunks)
    if JSON_LENGTH not in response.headers:
        claim(jsontext.parsed_size(reply))
    return reply


def _is_much_text(inputs: Tensors) -> bool:
    return element_total(inputs) > MANY_NUMBERS or byte_total(inputs) > LARGE_TEXT


def _path(protocol: str, model: str, version: str) -> str:
    path = f"/{protocol}/models/{quote(model, safe='')}"
    return f"{path}/versions/{quote(version, safe='')}" if version else path


def _message(reply: bytes, status: int) -> str:
    message: object = reply[:500].decode(errors="replace")
    with suppress(errors.PixrelayError, AttributeError):
        document = jsontext.loads(reply, arrays=False)
        message = next(filter(None, map(document.get, ("error", "detail", "message"))), message)
    return errors.redact(str(message)) or f"HTTP status {status}"
