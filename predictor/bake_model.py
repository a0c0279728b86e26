"""For the Dockerfile: copy the files of the hub model SPEC into a folder of its name under DIR."""

import shutil
import sys
from pathlib import Path

from pixrelay.settings import ModelSettings
from pixrelay_predictor.formats import format_of
from pixrelay_predictor.formats.hub import Hub
from pixrelay_predictor.formats.hub.files import locate
from pixrelay_predictor.loading.specs import model_specs

text, parent = sys.argv[1:]
[spec] = model_specs(ModelSettings(model=(text,)))
if Path(spec.location).is_absolute() or not isinstance(format_of(spec.location), Hub):
    sys.exit(f"MODEL={text} is not a hub model; COPY other models into an image built on this one")
shutil.copytree(locate(spec).folder, Path(parent) / spec.name)
