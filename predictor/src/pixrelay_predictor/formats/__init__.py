"""The kinds of model that can be loaded. Importing this package imports no torch."""

import os
from pathlib import Path

from pixrelay.errors import StartupError
from pixrelay_predictor.formats.base import Format
from pixrelay_predictor.formats.exported import Exported
from pixrelay_predictor.formats.hub import Hub
from pixrelay_predictor.formats.mlflow import Mlflow
from pixrelay_predictor.formats.onnx_file import OnnxFile
from pixrelay_predictor.formats.optimized import Optimized
from pixrelay_predictor.formats.python_file import PythonFile
from pixrelay_predictor.formats.torchscript import TorchScript
from pixrelay_predictor.formats.torchserve import TorchServe
from pixrelay_predictor.formats.torchvision import Torchvision

# The first that recognises a location opens it.
FORMATS: tuple[Format, ...] = (
    Torchvision(),
    PythonFile(),
    Optimized(),
    TorchServe(),
    Mlflow(),
    Hub(),
    OnnxFile(),
    Exported(),
    TorchScript(),
)


def format_of(location: str) -> Format:
    for each in FORMATS:
        if each.recognises(location):
            return each
    if not Path(location).is_file():
        examples = ", ".join(each.example for each in FORMATS)
        raise StartupError(
            f"--model {location!r}: no such file or folder. A model is one of: {examples}, a URL"
        )
    if not os.access(location, os.R_OK):
        raise StartupError(f"can't read {location}: this user has no permission")
    raise StartupError(
        f"{location} is neither a torch.export program nor TorchScript. If it holds weights, pass "
        "it as --weights, with --model torchvision:NAME or FILE.py:CALLABLE for the architecture"
    )


def likely_formats(path: Path) -> list[Format]:
    """The formats that a file or folder may have, judged only by its suffix or marker file."""
    if path.is_dir():
        return [each for each in FORMATS if os.access(path, os.X_OK) and each.recognises(str(path))]
    return [each for each in FORMATS if path.suffix.lower() in each.suffixes]
