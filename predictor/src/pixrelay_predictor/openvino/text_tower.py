"""A text tower as an OpenVINO graph, and its files beside those of the photos' graph."""

import mmap
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
import openvino as ov
from pydantic import TypeAdapter

from pixrelay.errors import ModelError, StartupError, first_line
from pixrelay.process.cpus import cpu_count
from pixrelay.serving.texts import Tokenize, token_rows
from pixrelay.settings import MIB
from pixrelay_predictor.analysis.texts import TRIAL_TEXTS, trial_rows
from pixrelay_predictor.engines import Engine
from pixrelay_predictor.engines.openvino_engine import OpenVinoEngine, core
from pixrelay_predictor.engines.timing import speed_up
from pixrelay_predictor.engines.tokenizer import VOCABULARY_COPIES, Tokenization
from pixrelay_predictor.engines.two_towers import TextArtifact
from pixrelay_predictor.spec import RunOptions

GRAPH, WEIGHTS, VOCABULARY = TEXT_FILES = "text.xml", "text.bin", "text.vocabulary"
OUTPUT = "text_embeds"
_TOKENIZATION = TypeAdapter(Tokenization)
_CHUNK = 16 * MIB
_LEAST_COSINE = 0.999
_WORTHWHILE_GAIN = 1.1


@dataclass
class OpenVinoTexts(TextArtifact):
    """Its files are memory-mapped, so they cost no memory until used, and survive deletion."""

    files: Mapping[str, mmap.mmap]
    checksums: Mapping[str, int]
    tokenization: Tokenization
    max_tokens: int
    precision: str | None = None  # as `optimize` chose it. None: the same as for photos

    @classmethod
    def read(cls, entry: Mapping[str, Any], folder: Path, *, is_whole: bool = False) -> Self:
        """`entry` is what `write` returned. `is_whole` says that its files were checked before.

        Raises OSError, LookupError or ValueError.
        """
        tokenization = _TOKENIZATION.validate_python(entry["tokenization"])
        files = {name: _mapped(folder / name) for name in TEXT_FILES}
        texts = cls(files, entry["crc32"], tokenization, entry["max_tokens"], entry["precision"])
        if not is_whole:
            texts._check_files()
        return texts

    @classmethod
    def of_graph(
        cls, graph: ov.Model, tokenization: Tokenization, vocabulary: bytes, max_tokens: int
    ) -> Self:
        """Saves the graph and maps it back in, so that it no longer keeps torch's weights alive."""
        with TemporaryDirectory(prefix="pixrelay-") as name:
            try:
                ov.save_model(graph, Path(name, GRAPH), compress_to_fp16=False)
                Path(name, VOCABULARY).write_bytes(vocabulary)
            except (OSError, RuntimeError) as error:
                cause = first_line(error)
                raise StartupError(f"can't write its text tower ({cause}); see TMPDIR") from None
            files = {each: _mapped(Path(name, each)) for each in TEXT_FILES}
        checksums = {name: _checksum(file) for name, file in files.items()}
        return cls(files, checksums, tokenization, max_tokens)

    def write(self, folder: Path) -> dict[str, Any]:
        """Returns its entry for the manifest."""
        for name, file in self.files.items():
            (folder / name).write_bytes(file)
            file.madvise(mmap.MADV_DONTNEED)
        return {
            "crc32": dict(self.checksums),
            "tokenization": _TOKENIZATION.dump_python(self.tokenization, mode="json"),
            "max_tokens": self.max_tokens,
            "precision": self.precision,
        }

    def memory(self, run: RunOptions) -> int:
        copies = 1 if run.is_lean else min(cpu_count(), 2)
        return copies * len(self.files[WEIGHTS]) + VOCABULARY_COPIES * len(self.files[VOCABULARY])

    def open(self, run: RunOptions) -> tuple[Tokenize, Engine]:
        try:
            self._check_files()
        except ValueError:
            raise ModelError("the text tower's files were overwritten; load it again") from None
        tokenize, engine = self._tokenizer(), self.engine(self.precision or run.precision)
        self.files[WEIGHTS].madvise(mmap.MADV_DONTNEED)  # compiling has repacked them
        if not run.is_lean:  # a lone text gets a second copy, which takes every core
            engine.tune(self.tokenization.inputs(trial_rows(tokenize, self.max_tokens)[:1]))
        return tokenize, engine

    def engine(self, precision: str = "FP32") -> OpenVinoEngine:
        weights = self.files[WEIGHTS]
        tensor = ov.Tensor(np.frombuffer(weights, np.uint8), shared_memory=True)
        graph = core().read_model(self.files[GRAPH][:].decode(), tensor)
        return OpenVinoEngine(graph, [OUTPUT], precision, weights)

    def fastest(self) -> tuple[Self, str]:
        """Chooses BF16 if it is faster here and gives the same vectors, and says why in a line."""
        in_fp32, exact = replace(self, precision="FP32"), self.engine()
        if not (rounded := self.engine("BF16")).has_its_precision:
            return in_fp32, "Texts stay in FP32, as this processor has no BF16."
        tokenize = self._tokenizer()
        fitting = [text for text in TRIAL_TEXTS if 0 < len(tokenize(text)) <= self.max_tokens]
        rows = token_rows(tokenize, fitting, self.max_tokens)
        inputs = self.tokenization.inputs(rows)
        one, other = (each.run(inputs, alone=False)[OUTPUT] for each in (exact, rounded))
        lengths = np.linalg.norm(one, axis=1) * np.linalg.norm(other, axis=1)
        cosine = float(((one * other).sum(1) / lengths).min())
        gain = speed_up(rounded, exact, [self.tokenization.inputs(rows[:4])])
        is_better = cosine > _LEAST_COSINE and gain > _WORTHWHILE_GAIN
        return replace(self, precision="BF16") if is_better else in_fp32, (
            f"Texts run in {'BF16' if is_better else 'FP32'}: BF16 has {gain:.2f}x the speed, and "
            f"a cosine of at least {cosine:.4f} with FP32 on {len(rows)} trial texts."
        )

    def _tokenizer(self) -> Tokenize:
        return self.tokenization.tokenizer(self.files[VOCABULARY][:])

    def _check_files(self) -> None:
        for name, file in self.files.items():
            # Reading past the end of a mapped file that has shrunk would kill the process.
            if file.size() != len(file) or _checksum(file) != self.checksums[name]:
                raise ValueError(f"{name} does not match its checksum")


def _mapped(path: Path) -> mmap.mmap:
    """The mapping is copy-on-write, as OpenVINO can't share a read-only array."""
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def _checksum(file: mmap.mmap) -> int:
    """Drops each chunk's pages after reading them, so that RSS doesn't grow."""
    checksum = 0
    for start in range(0, len(file), _CHUNK):
        checksum = zlib.crc32(memoryview(file)[start : start + _CHUNK], checksum)
        file.madvise(mmap.MADV_DONTNEED, start, _CHUNK)
    return checksum
