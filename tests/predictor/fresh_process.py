"""Loads a model in a new interpreter, where some packages may be made to look uninstalled."""

import json
import os
import subprocess
import sys

_PROGRAM = """
import json, sys
from pathlib import Path
spec, cache, *absent = sys.argv[1:]
sys.modules.update(dict.fromkeys(absent))
import numpy as np
from pixrelay.errors import StartupError
from pixrelay.settings import ModelSettings
from pixrelay_predictor import loading
from pixrelay_predictor.loading.specs import model_specs
settings = ModelSettings(model=(spec,), cache_dir=Path(cache), device="cpu")
try:
    model = loading.load(*model_specs(settings))
except StartupError as error:
    print(json.dumps({"error": str(error)}))
    sys.exit()
ones = np.ones((1, *model.info.inputs[0].shape[1:]), np.float32)
(output,) = model.engine.run({model.info.inputs[0].name: ones}, alone=True).values()
modules = [name for name, module in sys.modules.items() if module]
print(json.dumps({"output": output.tolist(), "labels": model.info.labels, "modules": modules}))
"""


def load_afresh(spec, cache, absent=(), **variables):
    command = [sys.executable, "-c", _PROGRAM, str(spec), str(cache), *absent]
    env = os.environ | variables
    return json.loads(subprocess.check_output(command, env=env, timeout=120))
