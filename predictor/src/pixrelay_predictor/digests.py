"""The digest that tells one set of weights from another."""

import hashlib
import mmap
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from pixrelay_predictor.formats import hub
from pixrelay_predictor.sources import Kind, ModelSource

# In an ONNX file: the key `location`, then a length, then the name of a file of weights.
_EXTERNAL_DATA = re.compile(rb"\n\x08location\x12([\x01-\x7f])")


def digest_of(source: ModelSource) -> str:
    if source.kind is Kind.TORCHVISION and not source.weights:  # its name fixes its weights
        return _joined([source.spec, ""])
    return digest_of_files(_weight_files(source))


def digest_of_files(files: Sequence[Path]) -> str:
    """Of one file, what `sha256sum` prints."""
    return _joined([*map(sha256_of, files)])


def sha256_of(path: Path) -> str:
    target = path.resolve()
    if target.parent.name == "blobs" and len(target.name) == 64:
        return target.name  # the hub's cache names a large file after its content
    status = target.stat()
    return _hashed(target, status.st_size, status.st_ctime_ns)


@lru_cache(64)
def _hashed(path: Path, *_: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _joined(parts: list[str]) -> str:
    digest = parts[0] if len(parts) == 1 else hashlib.sha256("\n".join(parts).encode()).hexdigest()
    return f"sha256:{digest}"


def _weight_files(source: ModelSource) -> list[Path]:
    path = Path(source.spec)
    if source.weights:
        return [source.weights.file]
    match source.kind:
        case Kind.HUB | Kind.HUB_FOLDER:
            return hub.locate(source).weights
        case Kind.PYTHON:
            return [Path(source.spec.rpartition(":")[0])]
        case Kind.OPTIMIZED:
            return [path / "model.xml", path / "model.bin"]
        case Kind.ONNX:
            return [path, *_external_data(path)]
        case Kind.ARCHIVE if path.is_dir():
            return [f for f in sorted(path.rglob("*")) if f.is_file() and f.suffix != ".pyc"]
    return [path]


def _external_data(onnx: Path) -> list[Path]:
    with onnx.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        spans = [(found.end(), ord(found[1])) for found in _EXTERNAL_DATA.finditer(content)]
        names = {content[start : start + size].decode(errors="replace") for start, size in spans}
    return [path for name in sorted(names) if (path := onnx.parent / name).is_file()]
