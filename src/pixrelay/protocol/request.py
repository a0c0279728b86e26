"""An inference request and its reply, whichever protocol carries them.

A payload is an element of a BYTES input: usually an image file.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache
from typing import Any, Self
from urllib.parse import parse_qsl

from pydantic import TypeAdapter, ValidationError

from pixrelay.errors import BadInputError, PixrelayError, StaleModelError, quoted
from pixrelay.imaging.geometry import MAX_SIDE, Placement
from pixrelay.model.info import ModelInfo
from pixrelay.protocol.handler import HandlerReply
from pixrelay.protocol.headers import ANSWERS, FINGERPRINT, OPTIONS, PLACEMENT
from pixrelay.protocol.multipart import Part, uploaded_files
from pixrelay.protocol.options import Options
from pixrelay.tensors import Tensors

DEFAULT_TOP_K = 5
ANSWERS_OUTPUT = "answers"


@dataclass(frozen=True, slots=True)
class Instances:
    """v1's JSON. It states no datatypes, so only the model can say how to read it."""

    text: bytes


@dataclass(frozen=True, slots=True)
class Body:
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


@dataclass(frozen=True, slots=True)
class RequestedOutput:
    binary: bool | None = None  # None: as the request says
    classes: int = 0  # above 0: Triton's top-k strings in place of the tensor

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any]) -> Self:
        return cls(flag(parameters, "binary_data"), count(parameters, "classification") or 0)


@dataclass(slots=True)
class Request:
    inputs: Tensors | Instances | Body
    outputs: dict[str, RequestedOutput] = field(default_factory=dict)  # empty: all
    id: str = ""
    binary: bool = False  # reply with raw bytes
    timeout: float | None = None  # seconds
    wants: Wants = Wants.TENSORS
    options: Options = field(default_factory=dict)  # for the task; `read_inputs` adds v1's
    hook_options: Options = field(default_factory=dict)  # given with tensors: only hooks read them
    placement: Placement | None = None  # of the photo that a transformer made the tensor from
    fingerprint: str | None = None  # of the model that a transformer or Client prepared it for
    lone: bool = False  # its caller sent one body, and knows of no inputs or indexes
    may_repeat: bool = False  # it may be served again, so its text must be kept

    @classmethod
    def for_body(cls, body: Body, options: Options) -> Self:
        return cls(body, wants=Wants.ANSWERS, options=options, lone=True)

    def add_options(self, of_body: Options) -> None:
        """Those that it has already, from its query, win."""
        self.options = {**of_body, **self.options}

    @property
    def all_options(self) -> Options:
        given = {**self.hook_options, **self.options}
        return {name: text for name, text in given.items() if name != "binary_data_output"}

    def wants_answers(self, payloads: str | None) -> bool:
        """`payloads` names the input that holds them, if any does."""
        if self.wants is Wants.ANSWERS:
            return payloads is not None
        return self.wants is Wants.ANSWERS_AS_TENSOR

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
        """Takes in what our own transformer and client send beside the protocols."""
        self.fingerprint = headers.get(FINGERPRINT)
        if OPTIONS in headers:
            self.options = {**self.options, **dict(parse_qsl(headers[OPTIONS], True))}
        if top_k := headers.get(ANSWERS):
            self.wants = Wants.ANSWERS_AS_TENSOR
            # 0.1.0 sends its default as if it had been asked for, which would cut a list of boxes.
            if OPTIONS not in headers and top_k != str(DEFAULT_TOP_K):
                self.options = {**self.options, "top_k": top_k[:9]}
            if PLACEMENT in headers:
                self.placement = _placement_in(headers[PLACEMENT])
        elif self.fingerprint:
            self._want_tensors()  # a transformer makes the answers itself
        return self

    def _want_tensors(self) -> None:
        self.wants, self.hook_options, self.options = Wants.TENSORS, self.all_options, {}

    def with_named_answers(self, info: ModelInfo) -> Self:
        """On v2, where a caller asks for answers as an output."""
        if ANSWERS_OUTPUT in self.outputs and all(s.name != ANSWERS_OUTPUT for s in info.outputs):
            self.wants = Wants.ANSWERS_AS_TENSOR
        elif self.wants is Wants.TENSORS:
            self._want_tensors()
        return self

    def check_against(self, info: ModelInfo) -> None:
        if self.fingerprint not in (None, info.fingerprint):
            raise StaleModelError("the request was prepared for another model; read its metadata")
        if self.outputs and info.outputs:
            ours = [ANSWERS_OUTPUT] if self.wants is Wants.ANSWERS_AS_TENSOR else []
            self.check_output_names([spec.name for spec in info.outputs] + ours)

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
    response: HandlerReply | None = None  # a TorchServe handler's own, on TorchServe's route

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
