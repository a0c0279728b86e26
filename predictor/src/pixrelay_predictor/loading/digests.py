"""The digest that tells one set of weights from another."""

import hashlib
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from pixrelay.process.stamps import Stamp, stamp_of
from pixrelay_predictor.formats.base import Format
from pixrelay_predictor.spec import ModelSpec


def digest_of(model_format: Format, spec: ModelSpec) -> str:
    files = [spec.weights.file] if spec.weights else model_format.files(spec).weights
    return digest_of_files(files) if files else _joined([spec.location, ""])


def digest_of_files(files: Sequence[Path]) -> str:
    """For a single file, this is the hash that `sha256sum` prints."""
    return _joined([*map(sha256_of, files)])


def sha256_of(path: Path) -> str:
    target = path.resolve()
    if target.parent.name == "blobs" and len(target.name) == 64:
        return target.name  # the hub's cache names a large file after its content
    # Open `path`, not `target`: a link through /proc/PID/root resolves to a path that we can't see.
    return _hashed(path, stamp_of(path))


@lru_cache(1 << 14)  # so that a reload doesn't hash the files again, even among thousands of models
def _hashed(path: Path, _: Stamp) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _joined(parts: list[str]) -> str:
    digest = parts[0] if len(parts) == 1 else hashlib.sha256("\n".join(parts).encode()).hexdigest()
    return f"sha256:{digest}"
