"""The public clients. `Client` is `AsyncClient` on an event loop in a thread of its own."""

import asyncio
import os
import textwrap
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import orjson
from numpy.typing import ArrayLike, NDArray

from pixrelay import errors
from pixrelay.client import connect
from pixrelay.client.arguments import (
    ImageLike,
    image_files,
    is_batch,
    options_of,
    tensors_of,
    text_payloads,
)
from pixrelay.client.connection import Connection, Inference, Target, for_one_image, reading_reply
from pixrelay.client.description import Description
from pixrelay.client.pin import ModelReplacedError, Pin
from pixrelay.model.info import published_fingerprint
from pixrelay.process.threads import offload_if
from pixrelay.protocol import jsontext, v1
from pixrelay.protocol.options import CANDIDATE_LABELS, Options
from pixrelay.settings import MIB, PROTOCOLS
from pixrelay.tensors import Tensors, bytes_tensor

T = TypeVar("T")
Protocol = Literal["v1", "v2", "grpc-v2"]

_MAX_ATTEMPTS = 12  # Old and new pods may alternate behind one address.
_BEING_REPLACED = "the server's model is being replaced; retry soon"
# A request of this size is within a server's default limits, even as base64.
_PART_IMAGES, _PART_BYTES = 64, 32 * MIB


class AsyncClient:
    """`Client`, for asyncio. Any number of tasks may share one."""

    def __init__(
        self,
        url: str,
        model: str | None = None,
        *,
        version: str | int | None = None,
        protocol: Protocol = "v2",
        api_key: str | None = None,
        timeout: float = 60.0,
        ca: str | os.PathLike[str] | None = None,
    ) -> None:
        key = (api_key or "").strip()
        if protocol not in PROTOCOLS:
            raise errors.BadInputError(
                f"protocol: expected one of {PROTOCOLS}, got {errors.quoted(protocol)}"
            )
        if not timeout > 0:
            raise errors.BadInputError(f"timeout: expected seconds above 0, got {timeout}")
        if not key.isprintable():
            raise errors.BadInputError("the API key holds a control character")
        try:
            self._url, self._target = url, Target.parse(url, Path(ca) if ca else None)
        except ValueError as error:
            raise errors.BadInputError(f"url: {error}, with the gRPC port for grpc-v2") from None
        self._name, self._protocol, self._timeout = model, protocol, timeout
        self._version = "" if version is None else str(version)
        self._headers = {"authorization": f"Bearer {key}"} if key else {}
        self._model: Description | None = None
        # A connection belongs to one event loop, and a client may outlive that loop, as across two
        # calls of `asyncio.run` or a fork.
        self._connections: dict[asyncio.AbstractEventLoop, Connection] = {}

    async def predict(
        self,
        images: ImageLike | Iterable[ImageLike],
        *,
        top_k: int | None = None,
        threshold: float | None = None,
        normalize: bool | None = None,
        candidate_labels: Iterable[str] | None = None,
        **options: Any,
    ) -> Any:
        """The answer for one image, or a list of answers for any number of them."""
        options[CANDIDATE_LABELS] = candidate_labels
        checked = options_of(dict(options, top_k=top_k, threshold=threshold, normalize=normalize))
        batch: list[Any] = list(images) if is_batch(images) else [images]  # type: ignore[arg-type]
        for _ in range(_MAX_ATTEMPTS):
            with suppress(ModelReplacedError):  # The new model then answers the whole list.
                answers = await self._predict_list(batch, 0, checked, None)
                return answers if is_batch(images) else for_one_image(answers)
        raise errors.UnavailableError(_BEING_REPLACED)

    async def embed_text(self, texts: str | Iterable[str], *, normalize: bool | None = None) -> Any:
        """A two-tower model's vector for one text, or a list of them for any number of texts."""
        vectors = await self.predict(text_payloads(texts), normalize=normalize)
        return vectors[0] if isinstance(texts, str) else vectors

    async def infer(self, inputs: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        """The model's output tensors, by name."""

        async def send(model: Description) -> Tensors:
            # Over v1, someone else's predictions need not be what its v2 metadata says.
            specs = model.info.outputs if model.fingerprint else ()
            tensors = tensors_of(inputs, model.info.inputs)
            return await self._send(model, tensors, outputs=specs, fingerprint=model.fingerprint)

        outputs = await self._with_model(send)
        return {name: a if a.flags.writeable else a.copy() for name, a in outputs.items()}

    async def metadata(self) -> dict[str, Any]:
        """The model's name, inputs and outputs, as the Open Inference Protocol states them."""
        self._model = None
        metadata = (await self._current_model()).info.to_metadata()
        return {key: value for key, value in metadata.items() if key != "properties"}

    async def close(self) -> None:
        if connection := self._connections.pop(asyncio.get_running_loop(), None):
            await connection.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def _connection(self) -> Connection:
        loop = asyncio.get_running_loop()
        if loop not in self._connections:
            try:
                self._connections[loop] = connect(self._protocol, self._target)
            except OSError as error:
                raise errors.BadInputError(f"ca {self._target.ca}: {error.strerror}") from error
        return self._connections[loop]

    async def _with_model(self, work: Callable[[Description], Awaitable[T]]) -> T:
        """Run `work` within the timeout, and again if the server's model has been replaced."""
        try:
            async with asyncio.timeout(self._timeout):
                for _ in range(_MAX_ATTEMPTS):
                    model = self._model = self._model or await self._describe()
                    try:
                        return await work(model)
                    except errors.StaleModelError:
                        self._model = None
        except TimeoutError:
            raise errors.DeadlineError(f"no answer within {self._timeout:g} s") from None
        except errors.NotFoundError:
            self._model = None  # the server's only model may have a new name
            raise
        except errors.UnreachableError as error:
            raise errors.UnreachableError(self._why_unreachable(str(error))) from None
        raise errors.UnavailableError(_BEING_REPLACED)

    async def _current_model(self) -> Description:
        return await self._with_model(lambda model: asyncio.sleep(0, result=model))

    def _why_unreachable(self, reason: str) -> str:
        port = "gRPC" if self._protocol == "grpc-v2" else "HTTP"
        if "Connect call failed" in reason or "Connection refused" in reason:
            return f"nothing answers at {self._url}; is the server up, with that {port} port?"
        if "CERTIFICATE_VERIFY_FAILED" in reason:
            return f"the certificate of {self._url} is not trusted for that name; see ca (--ca)"
        reason = textwrap.shorten(reason.removeprefix("the connection failed: "), 160)
        return f"can't reach {self._url}; is that the server's {port} port? ({reason})"

    async def _describe(self) -> Description:
        name = self._name or await self._only_name()
        metadata = await self._connection.metadata(name, "", self._headers)
        if self._version and published_fingerprint(metadata):  # others may have no such route
            metadata = await self._connection.metadata(name, self._version, self._headers)
        with reading_reply():
            return Description(name, metadata)

    async def _only_name(self) -> str:
        names = await self._connection.names(self._headers)
        if not names:
            raise errors.NotFoundError(
                f"{self._url} lists no models; check the URL, or name the model"
            )
        if len(names) > 1:
            raise errors.BadInputError(
                f"the server has several models; name one of {', '.join(names)}"
            )
        return names[0]

    async def _predict_list(
        self, images: list[Any], start: int, options: Options, pin: Pin | None
    ) -> Any:
        """Splits a list that is too large for one request. `start` is its offset, for errors."""
        if 0 < len(images) <= _PART_IMAGES:
            is_slow = any(type(image) is not bytes for image in images)
            images = await offload_if(is_slow, image_files, images, start)
            if len(images) == 1 or sum(map(len, images)) <= _PART_BYTES:
                try:
                    # Without a pin, the server draws a version by the model's traffic.
                    send = pin.answers if pin else self._answers
                    return await self._with_model(partial(send, images, options))
                except errors.PixrelayError as error:
                    if len(images) == 1 or not isinstance(error, errors.LimitError):
                        raise errors.counted_from(start, error) from error.__cause__
        if not pin:
            self._model = None  # The cached version may have lost its traffic since.
            pin = Pin(self)
        answers, size = [], min(_PART_IMAGES, (len(images) + 1) // 2 or 1)
        for at in range(0, len(images), size):
            part = await self._predict_list(images[at : at + size], start + at, options, pin)
            with reading_reply():
                answers.extend(part)
        return answers

    async def _answers(
        self, files: list[bytes], options: Options, model: Description, **asked: Any
    ) -> Any:
        name = model.info.inputs[0].name if model.info.inputs else "input-0"
        payloads = bytes_tensor(files)
        if refusal := model.refusal_of(options):
            self._model = None  # Read it again next time, in case it has been upgraded.
            raise refusal
        if CANDIDATE_LABELS in options and model.info.text_tower:
            # During a rollout, an older pod may be at the same address. The fingerprint makes it
            # refuse the request.
            asked["fingerprint"] = model.fingerprint
        if model.fingerprint is None:
            if model.info.inputs and len(model.info.inputs[0].shape) == 2:
                payloads = payloads.reshape(-1, 1)  # as Triton declares a batch of files
            outputs = await self._send(model, {name: payloads})
            return orjson.loads(jsontext.dumps(v1.rows_of(outputs)))
        # The server makes the answers, so they match v1's for any protocol and any hook.
        outputs = await self._send(
            model, {name: payloads}, options=options, wants_answers=True, **asked
        )
        with reading_reply():
            return [orjson.loads(bytes(text)) for text in outputs["answers"]]

    async def _send(self, model: Description, inputs: Tensors, **asked: Any) -> Tensors:
        sent = Inference(model.name, inputs, self._headers, **{"version": self._version, **asked})
        return await self._connection.infer(sent, self._timeout)


class Client:
    """Calls one model of a server. Any number of threads may share one.

    `url` has the HTTP port, or the gRPC port for the protocol `grpc-v2`. Without `model`, the
    server must have only one. Without `version`, the server chooses. `timeout` is in seconds, for
    each request. `ca` is a PEM file of authorities to trust for `https`. Every failure is a
    `PixrelayError`.
    """

    def __init__(
        self,
        url: str,
        model: str | None = None,
        *,
        version: str | int | None = None,
        protocol: Protocol = "v2",
        api_key: str | None = None,
        timeout: float = 60.0,
        ca: str | os.PathLike[str] | None = None,
    ) -> None:
        self._client = AsyncClient(
            url, model, version=version, protocol=protocol, api_key=api_key, timeout=timeout, ca=ca
        )
        weakref.finalize(self, _close_forgotten, self._client)

    def predict(
        self,
        images: ImageLike | Iterable[ImageLike],
        *,
        top_k: int | None = None,
        threshold: float | None = None,
        normalize: bool | None = None,
        candidate_labels: Iterable[str] | None = None,
        **options: Any,
    ) -> Any:
        """The answer for one image, or a list of answers for any number of them."""
        # A generator runs the caller's code, which must stay off the event loop.
        if isinstance(images, Iterator) and is_batch(images):
            images = list(images)
        if isinstance(candidate_labels, Iterator):
            candidate_labels = list(candidate_labels)
        options[CANDIDATE_LABELS] = candidate_labels
        options.update(top_k=top_k, threshold=threshold, normalize=normalize)
        return _run(self._client.predict(images, **options))

    def embed_text(self, texts: str | Iterable[str], *, normalize: bool | None = None) -> Any:
        """A two-tower model's vector for one text, or a list of them for any number of texts."""
        texts = list(texts) if isinstance(texts, Iterator) else texts
        return _run(self._client.embed_text(texts, normalize=normalize))

    def infer(self, inputs: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        """The model's output tensors, by name."""
        return _run(self._client.infer(inputs))

    def metadata(self) -> dict[str, Any]:
        """The model's name, inputs and outputs, as the Open Inference Protocol states them."""
        return _run(self._client.metadata())

    def close(self) -> None:
        _run(self._client.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_THREAD = "pixrelay-client"
_starting = threading.Lock()


@cache
def _loop_of(process: int) -> asyncio.AbstractEventLoop:
    """The event loop that a process's clients share. It is keyed by pid, so a fork has its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=_THREAD, daemon=True).start()
    return loop


def _run(work: Coroutine[Any, Any, T]) -> T:
    with _starting:
        loop = _loop_of(os.getpid())
    future = asyncio.run_coroutine_threadsafe(work, loop)
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C


def _close_forgotten(client: AsyncClient) -> None:
    """Called by the garbage collector, in any thread, or at exit."""
    if client._connections:
        closing = asyncio.run_coroutine_threadsafe(client.close(), _loop_of(os.getpid()))
        if threading.current_thread().name != _THREAD:
            with suppress(TimeoutError):
                closing.result(1)
