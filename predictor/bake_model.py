"""For the Dockerfile: copy the files of the hub model SPEC into a folder of its name under DIR."""

import shutil
import sys
from pathlib import Path

from pixrelay.settings import ModelSettings
from pixrelay_predictor.formats.hub import locate
from pixrelay_predictor.sources import Kind, model_sources

spec, parent = sys.argv[1:]
[source] = model_sources(ModelSettings(model=(spec,)))
if source.kind is not Kind.HUB:
    sys.exit(f"MODEL={spec} is not a hub model; COPY other models into an image built on this one")
repository = locate(source)
shutil.copytree(repository.folder, Path(parent) / source.name)
