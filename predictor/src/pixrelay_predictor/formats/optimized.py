"""A folder that `pixrelay optimize` wrote."""

from dataclasses import replace
from pathlib import Path

from pixrelay.errors import StartupError
from pixrelay.model.text_files import read_json
from pixrelay.resolver import resolve_inputs
from pixrelay.resolver.doubted_levels import with_doubted_levels
from pixrelay_predictor.artifact import Artifact
from pixrelay_predictor.formats.base import Files, ReadyFormat
from pixrelay_predictor.openvino import folder
from pixrelay_predictor.openvino.text_tower import TEXT_FILES
from pixrelay_predictor.spec import ModelSpec


class Optimized(ReadyFormat):
    example = "an optimized folder"
    marker = folder.MANIFEST

    def default_name(self, location: str) -> str:
        path = Path(location)
        return str(read_json(path / folder.MANIFEST).get("name") or path.resolve().name)

    def files(self, spec: ModelSpec) -> Files:
        files = [Path(spec.location, name) for name in (folder.GRAPH, folder.WEIGHTS)]
        has_texts = read_json(Path(spec.location, folder.MANIFEST)).get("texts")
        return Files(files + [Path(spec.location, name) for name in TEXT_FILES if has_texts])

    def open(self, spec: ModelSpec) -> Artifact:
        spec.check_openvino_is_allowed(self.example)
        artifact = folder.read(Path(spec.location))
        if (problem := artifact.facts.recipe_problem) and not artifact.facts.recipe:
            artifact.facts = with_doubted_levels(artifact.facts, spec.overrides, problem)
        inputs = resolve_inputs(artifact.facts, spec.overrides).inputs
        if not artifact.conversion.takes(inputs):
            made, asked = (", ".join(map(str, s)) for s in (artifact.conversion.inputs, inputs))
            raise StartupError(
                f"{spec.location} was made for exactly {made}, and --config asks for {asked}; "
                "give that file to pixrelay optimize"
            )
        said = dict.fromkeys(("recipe", "task", "scores", "labels"), "the optimized folder")
        facts = artifact.facts.noting(engine=self.example, **said)
        # A folder with a task but no recipe can only have been made with stated inputs.
        artifact.facts = replace(
            facts, has_stated_inputs=facts.has_stated_inputs or facts.task != "raw"
        )
        return artifact
