"""A conversion on disk. The cache and `pixrelay optimize` write the same folder."""

import json
import mmap
import zlib
from dataclasses import asdict, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
from pydantic import TypeAdapter

from pixrelay.errors import StartupError, first_line
from pixrelay.model.contract import TensorSpec
from pixrelay.model.facts import Facts
from pixrelay.model.text_files import read_json
from pixrelay.process.stamps import Stamp, stamp_of
from pixrelay_predictor.analysis.probing import among_others, attempt, rows_vary
from pixrelay_predictor.engines.openvino_engine import OpenVinoEngine, core
from pixrelay_predictor.openvino.artifact import Findings, OpenVinoArtifact
from pixrelay_predictor.openvino.conversion import Conversion
from pixrelay_predictor.openvino.text_tower import TEXT_FILES, OpenVinoTexts
from pixrelay_predictor.openvino.tuning import Tuning, has_bf16

FORMAT_VERSIONS = (1, 2, 3)  # the last is the one that is written
MANIFEST, GRAPH, WEIGHTS = FILES = "pixrelay.json", "model.xml", "model.bin"
_FACTS, _TUNING = TypeAdapter(Facts), TypeAdapter(Tuning)


def write(conversion: Conversion, name: str, folder: Path) -> None:
    ov.save_model(conversion.graph, folder / GRAPH, compress_to_fp16=False)
    facts = _FACTS.dump_python(conversion.facts, mode="json")
    manifest = {
        "version": FORMAT_VERSIONS[-1],
        "name": name,
        "made_with": conversion.made_with,
        "crc32": {file: zlib.crc32(_mapped(folder / file) or b"") for file in (GRAPH, WEIGHTS)},
        "tuning": asdict(conversion.tuning),
        "graph": {
            "quantization": conversion.quantization,
            "rewrites": conversion.rewrites,
            "inputs": [asdict(spec) for spec in conversion.inputs],
            "sample_shapes": conversion.sample_shapes,
            **facts.pop("observed"),
        },
        "texts": conversion.texts and conversion.texts.write(folder),
        **facts,
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")


def read(folder: Path) -> OpenVinoArtifact:
    manifest = read_json(folder / MANIFEST)
    if (version := manifest.get("version")) not in FORMAT_VERSIONS:
        raise StartupError(
            f"{folder} has format version {version}, and this release reads 1 to 3; "
            "upgrade pixrelay, or run pixrelay optimize again"
        )
    try:
        before = _stamps(folder)
        xml, weights = (folder / GRAPH).read_bytes(), _mapped(folder / WEIGHTS)
        findings = _findings_for(before) if _stamps(folder) == before else Findings()
        for name, content in ((GRAPH, xml), (WEIGHTS, weights or b"")):
            # Damaged weights would load.
            if not findings.is_whole and zlib.crc32(content) != manifest["crc32"][name]:
                raise ValueError(f"{name} does not match its checksum")
        conversion = _parse(manifest, xml, weights)
        if entry := manifest.get("texts"):
            texts = OpenVinoTexts.read(entry, folder, is_whole=findings.is_whole)
            if texts.precision == "BF16" and not has_bf16():  # AVX-512 would emulate it, slowly
                texts = replace(texts, precision="FP32")
            conversion = replace(conversion, texts=texts)
        findings.is_whole = True
    except (OSError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise StartupError(f"{folder} is damaged: {first_line(error)}") from None
    if "scores" in manifest["graph"]:
        return OpenVinoArtifact(conversion, findings=findings)
    engine = None
    if not findings.facts:
        findings.facts = _migrated(conversion, engine := conversion.engine())
    return OpenVinoArtifact(replace(conversion, facts=findings.facts), engine, findings)


def _stamps(folder: Path) -> tuple[Stamp, ...]:
    names = (*FILES, *(name for name in TEXT_FILES if (folder / name).exists()))
    return tuple(stamp_of(folder / name) for name in names)


@lru_cache(1024)
def _findings_for(stamps: tuple[Stamp, ...]) -> Findings:
    return Findings()


def _parse(manifest: dict[str, Any], xml: bytes, weights: mmap.mmap | None) -> Conversion:
    tensor = ov.Tensor(
        np.frombuffer(weights or bytearray(1), np.uint8), shared_memory=bool(weights)
    )
    graph = manifest["graph"]
    return Conversion(
        graph=core().read_model(xml.decode(), tensor),
        facts=_FACTS.validate_python({**manifest, "observed": graph}),
        inputs=tuple(TensorSpec(**fields) for fields in graph["inputs"]),
        sample_shapes=tuple(map(tuple, graph["sample_shapes"])),
        quantization=graph["quantization"],
        made_with=dict(manifest["made_with"]),
        weights=weights,
        rewrites=None if (rewrites := graph.get("rewrites")) is None else tuple(rewrites),
        tuning=_TUNING.validate_python(manifest.get("tuning", {})),
    )


def _migrated(conversion: Conversion, engine: OpenVinoEngine) -> Facts:
    """Folders from before 0.3.0 lack some facts. Their notes and a run of the graph give them."""
    facts = conversion.facts
    if facts.observed.batches:
        batch = among_others(conversion.sample(), 3)
        if not rows_vary(attempt(conversion.for_any_rows(engine), batch).outputs):
            facts = facts.observing(max_rows=1)
    head, texts = "head" in facts.origins, "texts" in facts.origins
    facts = replace(facts, has_classifier_head=head, has_built_in_labels=texts)
    if facts.origins.get("recipe", "").endswith(("by itself", "its own transform")):
        facts = replace(facts, shown_recipe=facts.recipe)
    return replace(conversion, facts=facts).inspected(engine).facts


def _mapped(path: Path) -> mmap.mmap | None:
    """None for an empty file. It is copy-on-write, as OpenVINO can't share a read-only array."""
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) if path.stat().st_size else None
