"""An inference request and its reply, whichever protocol carries them.

A payload is an element of a BYTES input: usually an image file, or else a text (see `texts.py`).
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache
from types import MappingProxyType
from typing import Any, NamedTuple, Self
from urllib.parse import parse_qsl

from pydantic import TypeAdapter, ValidationError

from pixrelay.errors import BadInputError, PixrelayError, quoted
from pixrelay.imaging.geometry import MAX_SIDE, Placement
from pixrelay.model.info import ModelInfo
from pixrelay.protocol.handler import HandlerReply
from pixrelay.protocol.headers import ANSWERS, FINGERPRINT, OPTIONS, PLACEMENT
from pixrelay.protocol.multipart import Part, uploaded_files
from pixrelay.protocol.options import Options
from pixrelay.tensors import Tensors

DEFAULT_TOP_K = 5
ANSWERS_OUTPUT = "answers"
_EMPTY: Mapping[str, Any] = MappingProxyType({})


class Instances(NamedTuple):
    """v1's JSON. It states no datatypes, so only the model can say how to read it."""

    payload: bytes


class Body(NamedTuple):
    """A body with no envelope. Whatever it holds, it gets exactly one answer."""

    data: bytes
    parts: list[Part] | None = None  # if it is a multipart upload
    query: bytes | None = None  # on TorchServe's route, where a handler gets the whole request

    @property
    def payload(self) -> bytes:
        first, *others = uploaded_files(self.parts) if self.parts else [self.data]
        if others:
            raise BadInputError(
                f"expected one file, got {1 + len(others)}; the v1 route takes several"
            )
        return first


class Wants(Enum):
    TENSORS = auto()
    ANSWERS = auto()  # for payloads; ready tensors get tensors
    ANSWERS_AS_TENSOR = auto()  # one BYTES output of JSON, which every protocol can carry


class RequestedOutput(NamedTuple):
    binary: bool | None = None  # None: as the request says
    classes: int = 0  # above 0: Triton's top-k strings in place of the tensor

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any]) -> Self:
        return cls(flag(parameters, "binary_data"), count(parameters, "classification") or 0)


class Request(NamedTuple):
    """Complete when a route has decoded it. It is a tuple because a frozen dataclass is slower."""

    inputs: Tensors
    outputs: Mapping[str, RequestedOutput] = _EMPTY  # empty: all
    id: str = ""
    binary: bool = False  # reply with raw bytes
    timeout: float | None = None  # seconds
    wants: Wants = Wants.TENSORS
    options: Options = _EMPTY
    crops: bool = False  # the reply also shows what the model saw
    unparsed: Instances | Body | None = None  # in place of `inputs`, for a hook or handler to read
    placement: Placement | None = None  # of the photo that a transformer made the tensor from
    fingerprint: str | None = None  # of the model that a transformer or Client prepared it for
    lone: bool = False  # the caller sent a bare body, so errors name no input or index

    @property
    def task_options(self) -> Options:
        """The options for the task. A request for tensors has none: its options are for hooks."""
        return _EMPTY if self.wants is Wants.TENSORS else self.options

    def wants_answers(self, *, has_payloads: bool) -> bool:
        return has_payloads if self.wants is Wants.ANSWERS else self.wants is not Wants.TENSORS

    @property
    def names_a_tensor(self) -> bool:
        """Whether it names an output other than `answers`."""
        return any(name != ANSWERS_OUTPUT for name in self.outputs)

    @property
    def wants_only_bytes(self) -> bool:
        """Whether no value of an output becomes text or a Python object."""
        named = self.outputs.items()
        if not named:
            return self.binary
        return all(self.wants_binary(name) and not wanted.classes for name, wanted in named)

    def wants_binary(self, output: str) -> bool:
        own = self.outputs[output].binary if output in self.outputs else None
        return self.binary if own is None else own

    def with_private_headers(self, headers: Mapping[str, str]) -> Self:
        """A copy that applies the private headers of our own transformer and client."""
        if not (FINGERPRINT in headers or ANSWERS in headers or OPTIONS in headers):
            return self
        options, wants, placement = self.options, self.wants, None
        if OPTIONS in headers:
            options = {**options, **dict(parse_qsl(headers[OPTIONS], True))}
        fingerprint = headers.get(FINGERPRINT)
        if headers.get(ANSWERS):
            wants = Wants.ANSWERS_AS_TENSOR
            placement = _placement_in(headers[PLACEMENT]) if PLACEMENT in headers else None
        elif fingerprint:
            wants = Wants.TENSORS  # a transformer makes the answers itself
        return self._replace(
            options=options, wants=wants, placement=placement, fingerprint=fingerprint
        )

    def with_named_answers(self, info: ModelInfo) -> Self:
        """On v2, a caller asks for answers by naming that output. A pipeline has no other."""
        if info.pipeline or (
            ANSWERS_OUTPUT in self.outputs and all(s.name != ANSWERS_OUTPUT for s in info.outputs)
        ):
            return self._replace(wants=Wants.ANSWERS_AS_TENSOR)
        return self

    def check_against(self, info: ModelInfo) -> None:
        if self.outputs and info.outputs:
            ours = [ANSWERS_OUTPUT] if self.wants is Wants.ANSWERS_AS_TENSOR else []
            # A pipeline's own output has that name too.
            self.check_output_names([*dict.fromkeys([spec.name for spec in info.outputs] + ours)])

    def check_output_names(self, names: list[str]) -> None:
        for name in self.outputs:
            if name not in names:
                raise BadInputError(f"no output named {quoted(name)}; the model has {names}")

    def locate(self, error: PixrelayError, name: str, index: int) -> PixrelayError:
        """The error, saying which payload of the input `name` it is about."""
        if self.lone:
            return error
        if self.wants is Wants.TENSORS or self.outputs:
            return error.at(f"{name[:60]}[{index}]")
        return error.at_instance(index)


@dataclass(slots=True)
class Reply:
    info: ModelInfo  # of the model that answered
    outputs: Tensors = field(default_factory=dict)
    answers: Any = None  # one for each payload, ready for JSON, if they were wanted
    placements: dict[int, Placement] = field(default_factory=dict)  # by image, where we decoded it
    crops: dict[int, bytes] = field(default_factory=dict)  # PNGs of what the model saw, if wanted
    tokens: int = 0  # in the request's texts, without padding
    response: HandlerReply | None = None  # a TorchServe handler's own, on TorchServe's route
    instances: Sequence[list[bytes]] = ()  # the payloads of each, if a handler read v1's JSON

    @property
    def outcome(self) -> tuple[int, str]:
        """For metrics and logs."""
        if self.response and self.response.status >= 400:
            return self.response.status, f"the handler set status {self.response.status}"
        return 200, "answered"


@cache
def _placements() -> TypeAdapter[Placement]:
    return TypeAdapter(Placement)


def _placement_in(text: str) -> Placement:
    with suppress(ValidationError):
        read = _placements().validate_json(text)
        is_positive = all(0 < n <= MAX_SIDE for n in (*read.size, *read.scale, *read.tensor))
        if is_positive and max(map(abs, read.corner)) < 2**40:
            return read
    raise BadInputError(f"{PLACEMENT}: expected a transformer's placement, got {quoted(text)}")


def top_k_of(options: Options, default: int = DEFAULT_TOP_K) -> int:
    if (text := options.get("top_k")) is None:
        return default
    if not (text.isascii() and text.isdecimal() and len(text) < 10 and int(text)):
        raise BadInputError(f"top_k: expected a whole number from 1, got {quoted(text)}")
    return int(text)


def flag(parameters: Mapping[str, Any], name: str) -> bool | None:
    value = parameters.get(name)
    if value is None or isinstance(value, bool):
        return value
    raise BadInputError(f"parameter {name}: expected true or false, got {quoted(value)}")


def count(parameters: Mapping[str, Any], name: str) -> int | None:
    value = parameters.get(name)
    if value is None or (type(value) is int and value >= 0):
        return value
    raise BadInputError(f"parameter {name}: expected a whole number, got {quoted(value)}")


def timeout_of(parameters: Mapping[str, Any]) -> float | None:
    """Triton's `timeout` parameter is in microseconds, and 0 means none."""
    microseconds = count(parameters, "timeout")
    return microseconds / 1e6 if microseconds else None
