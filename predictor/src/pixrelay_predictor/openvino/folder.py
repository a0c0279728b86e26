"""A conversion on disk. The cache and `pixrelay optimize` write the same folder."""

import json
import mmap
import zlib
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
from pydantic import TypeAdapter

from pixrelay.errors import StartupError, first_line
from pixrelay.model.contract import TensorSpec
from pixrelay.model.facts import Facts
from pixrelay.model.text_files import read_json
from pixrelay_predictor.analysis.probing import among_others, attempt, rows_vary
from pixrelay_predictor.engines.openvino_engine import core
from pixrelay_predictor.openvino.artifact import OpenVinoArtifact
from pixrelay_predictor.openvino.conversion import Conversion

FORMAT_VERSIONS = (1, 2)  # the last is the one that is written
MANIFEST, GRAPH, WEIGHTS = FILES = "pixrelay.json", "model.xml", "model.bin"
_FACTS = TypeAdapter(Facts)


def write(conversion: Conversion, name: str, folder: Path) -> None:
    ov.save_model(conversion.graph, folder / GRAPH, compress_to_fp16=False)
    facts = _FACTS.dump_python(conversion.facts, mode="json")
    manifest = {
        "version": FORMAT_VERSIONS[-1],
        "name": name,
        "made_with": conversion.made_with,
        "crc32": {file: zlib.crc32(_mapped(folder / file) or b"") for file in (GRAPH, WEIGHTS)},
        "graph": {
            "quantization": conversion.quantization,
            "rewrites": conversion.rewrites,
            "inputs": [asdict(spec) for spec in conversion.inputs],
            "sample_shapes": conversion.sample_shapes,
            **facts.pop("observed"),
        },
        **facts,
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")


def read(folder: Path) -> OpenVinoArtifact:
    manifest = read_json(folder / MANIFEST)
    if (version := manifest.get("version")) not in FORMAT_VERSIONS:
        raise StartupError(
            f"{folder} has format version {version}, and this release reads 1 and 2; "
            "upgrade pixrelay, or run pixrelay optimize again"
        )
    try:
        conversion = _parse(manifest, folder)
    except (OSError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise StartupError(f"{folder} is damaged: {first_line(error)}") from None
    return OpenVinoArtifact(conversion) if "scores" in manifest["graph"] else _migrated(conversion)


def _parse(manifest: dict[str, Any], folder: Path) -> Conversion:
    xml, weights = (folder / GRAPH).read_bytes(), _mapped(folder / WEIGHTS)
    for name, content in ((GRAPH, xml), (WEIGHTS, weights or b"")):
        if zlib.crc32(content) != manifest["crc32"][name]:  # damaged weights would load
            raise ValueError(f"{name} does not match its checksum")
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
    )


def _migrated(conversion: Conversion) -> OpenVinoArtifact:
    """Folders from before 0.3.0 lack some facts. Their notes and a run of the graph give them."""
    engine, facts = conversion.engine(), conversion.facts
    if facts.observed.batches:
        batch = among_others(conversion.sample(), 3)
        if not rows_vary(attempt(conversion.for_any_rows(engine), batch).outputs):
            facts = facts.observing(max_rows=1)
    head, texts = "head" in facts.origins, "texts" in facts.origins
    facts = replace(facts, has_classifier_head=head, has_built_in_labels=texts)
    if facts.origins.get("recipe", "").endswith(("by itself", "its own transform")):
        facts = replace(facts, shown_recipe=facts.recipe)
    return OpenVinoArtifact(replace(conversion, facts=facts).inspected(engine), engine)


def _mapped(path: Path) -> mmap.mmap | None:
    """None for an empty file. Copy-on-write only because OpenVINO shares no read-only array."""
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) if path.stat().st_size else None
