"""Triton's config.pbtxt: what we follow, what we may ignore, and what we must refuse."""

import re
from dataclasses import dataclass, field
from typing import Any

from google.protobuf.text_format import ParseError, Tokenizer

from pixrelay.errors import StartupError, first_line, quoted
from pixrelay.model.config_file import ModelKeys, TensorKeys
from pixrelay_predictor.spec import Reshape

Message = dict[str, list[Any]]  # any field may be repeated; a value is a text or a Message

_BACKENDS = {  # with the suffix of their files
    **dict.fromkeys(("pytorch", "pytorch_libtorch"), ".pt"),
    **dict.fromkeys(("onnxruntime", "onnxruntime_onnx"), ".onnx"),
    "pixrelay": "",
}
_READ = {
    *("name", "platform", "backend", "runtime", "default_model_filename", "version_policy"),
    *("max_batch_size", "input", "output", "model_transaction_policy"),
}
# These affect only speed, and never an answer.
_IGNORED = {
    *("dynamic_batching", "instance_group", "optimization", "parameters", "model_warmup"),
    *("response_cache", "cc_model_filenames", "metric_tags", "model_metrics"),
}
_REFUSED = {
    "ensemble_scheduling": "an ensemble is not supported; put the other steps in a hook",
    "sequence_batching": "no state is kept between requests",
    "batch_input": "no input is made from the batch",
    "batch_output": "no output is divided by the inputs' shapes",
    "model_repository_agents": "no agent is run on the model's files",
    "model_operations": "no library of operators is loaded",
}
_TENSOR_FLAGS = {"is_shape_tensor", "is_non_linear_format_io", "allow_ragged_batch", "optional"}
_TENSOR_KEYS = {"name", "data_type", "dims", "reshape", "format", "label_filename"}
_POSITION = re.compile(r"__(\d+)$")


@dataclass(frozen=True)
class VersionPolicy:
    latest: int | None = 1  # None: all
    specific: tuple[str, ...] = ()


@dataclass(frozen=True)
class TritonConfig:
    keys: ModelKeys = field(default_factory=ModelKeys)  # with the shapes that the model itself has
    reshapes: tuple[Reshape, ...] = ()
    max_batch_size: int = 0
    file_name: str | None = None
    policy: VersionPolicy = VersionPolicy()
    ignored: tuple[str, ...] = ()
    suffix: str = ""  # of the back end's files


def read_pbtxt(text: str, file: str) -> TritonConfig:
    try:
        return _config(_message(Tokenizer(text.splitlines()), end=""))
    except (ParseError, ValueError) as error:
        raise StartupError(f"{file}: {error}") from None
    except (TypeError, AttributeError, RecursionError) as error:
        cause = f"a value is of the wrong kind ({first_line(error)})"
        raise StartupError(f"{file}: {cause}") from None


def _config(message: Message) -> TritonConfig:
    for key in message.keys() & _REFUSED:
        raise ValueError(f"{key}: {_REFUSED[key]}")
    backends = {_one(message, key) for key in ("platform", "backend")} - {"", None}
    for other in backends - _BACKENDS.keys():
        advice = "; a Preprocess class can take its code" * (other == "python")
        raise ValueError(f"the back end {other} is not supported, only PyTorch and ONNX{advice}")
    if _one(message, "runtime", "").endswith(".py"):
        raise ValueError("runtime: a Python back end is not supported")
    if _is_on(_one(message, "model_transaction_policy", {}), "decoupled"):
        raise ValueError("model_transaction_policy: a request gets exactly one reply")
    _check_known(message, _READ | _IGNORED)

    rows = _number(_one(message, "max_batch_size", "0"), "max_batch_size", least=0)
    inputs, outputs = (_in_order(message.get(role, [])) for role in ("input", "output"))
    reshapes: list[Reshape] = []
    keys = ModelKeys(
        inputs=[_tensor(each, rows, reshapes, is_input=True) for each in inputs] or None,
        outputs=[_tensor(each, rows, reshapes, is_input=False) for each in outputs] or None,
        labels=(_one(outputs[0], "label_filename") or None) if outputs else None,
    )
    ignored = sorted(message.keys() & _IGNORED)
    ignored += [f"{_one(o, 'name')}'s label_filename" for o in outputs[1:] if "label_filename" in o]
    file_name, policy = _one(message, "default_model_filename"), _one(message, "version_policy", {})
    suffix = max((_BACKENDS[each] for each in backends), default="")
    return TritonConfig(
        keys, tuple(reshapes), rows, file_name, _policy(policy), tuple(ignored), suffix
    )


def _in_order(tensors: list[Message]) -> list[Message]:
    """A name such as INPUT__1 gives the tensor's position in a PyTorch model's call."""
    matches = [_POSITION.search(_one(tensor, "name", "")) for tensor in tensors]
    numbers = [int(found[1]) for found in matches if found]
    if len(numbers) < len(tensors):
        return tensors
    return [tensors[index] for index in sorted(range(len(tensors)), key=numbers.__getitem__)]


def _tensor(message: Message, rows: int, reshapes: list[Reshape], *, is_input: bool) -> TensorKeys:
    _check_known(message, _TENSOR_KEYS | _TENSOR_FLAGS)
    if not ((name := _one(message, "name")) and message.get("dims") and "data_type" in message):
        raise ValueError("every input and output needs a name, a data_type and dims")
    for flag in _TENSOR_FLAGS:
        if _is_on(message, flag):
            raise ValueError(f"{name}: {flag} is not supported")

    def shape(sizes: list[str]) -> tuple[int, ...]:
        return (*[-1][:rows], *(_number(size, f"{name}: a size", least=-1) for size in sizes))

    own = seen = shape(message["dims"])
    if "reshape" in message:
        _check_known(reshape := _one(message, "reshape"), {"shape"})
        own = shape(reshape.get("shape", []))
    if own != seen:
        reshapes.append(Reshape(name, is_input, seen, own))
    return TensorKeys(name=name, dtype=_one(message, "data_type"), shape=[*own])


def _policy(message: Message) -> VersionPolicy:
    match message:
        case {"all": _}:
            return VersionPolicy(latest=None)
        case {"latest": [latest]}:
            return VersionPolicy(_number(_one(latest, "num_versions", ""), "num_versions", least=1))
        case {"specific": [{"versions": [_, *_] as versions}]}:
            return VersionPolicy(0, tuple(str(_number(v, "versions", least=0)) for v in versions))
    if message:
        raise ValueError("version_policy: expected all, latest, or specific with its versions")
    return VersionPolicy()


def _check_known(message: Message, known: set[str]) -> None:
    for key in message.keys() - known:
        raise ValueError(f"unknown setting {quoted(key)}")


def _one(message: Message, key: str, default: Any = None) -> Any:
    first, *others = message.get(key) or [default]
    if others:
        raise ValueError(f"{key} is set twice")
    return first


def _is_on(message: Message, key: str) -> bool:
    return _one(message, key, "false").lower() not in ("false", "f", "0")


def _number(text: str, what: str, *, least: int) -> int:
    if not re.fullmatch(r"-?[0-9]+", text) or int(text) < least:
        raise ValueError(f"{what}: expected a whole number from {least}, got {quoted(text)}")
    return int(text)


def _message(tokens: Tokenizer, end: str) -> Message:
    """Parses by hand, as protobuf's parser needs Triton's whole schema or ignores misspelt keys."""
    fields: Message = {}
    while not (tokens.TryConsume(end) if end else tokens.AtEnd()):
        values = fields.setdefault(tokens.ConsumeIdentifier(), [])
        tokens.TryConsume(":")
        if tokens.TryConsume("["):
            while not tokens.TryConsume("]"):
                values.append(_value(tokens))
                tokens.TryConsume(",")
        else:
            values.append(_value(tokens))
        if not tokens.TryConsume(","):
            tokens.TryConsume(";")
    return fields


def _value(tokens: Tokenizer) -> Any:
    for start, end in (("{", "}"), ("<", ">")):
        if tokens.TryConsume(start):
            return _message(tokens, end)
    if tokens.token.startswith(("'", '"')):
        return tokens.ConsumeString()
    if not re.match(r"[\w.+-]", word := tokens.token):
        raise ValueError(f"expected a value, got {quoted(word)}")
    tokens.NextToken()
    return word
