"""Loading code and models that the user brought."""

import importlib.util
import os
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from types import ModuleType

from pixrelay.errors import StartupError, first_line

# Models load concurrently, but sys.path, sys.modules and the working folder are process-wide.
LOADING_CODE = threading.RLock()
_serial = count()
_folders: set[Path] = set()  # that code has been loaded from


@contextmanager
def user_file(path: Path) -> Iterator[ModuleType]:
    """Runs a Python file. An error in the block becomes a StartupError with the file and line."""
    # Two files may share a name, and neither may shadow an installed package.
    file = path.absolute()
    spec = importlib.util.spec_from_file_location(f"pixrelay_user_{next(_serial)}", file)
    if spec is None or spec.loader is None:
        raise StartupError(f"{path}: expected a Python file, with a name that ends in .py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        with importing_from(file.parent):
            spec.loader.exec_module(module)
            yield module
    except StartupError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(file)]
        raise StartupError(f"{path}{''.join(lines[-1:])}: {first_line(error)}") from error


@contextmanager
def importing_from(folder: Path) -> Iterator[None]:
    """Puts the folder's modules first, as for a script; afterwards they come last."""
    with LOADING_CODE:
        _forget_namesakes(folder)
        _folders.add(folder)
        sys.path.insert(0, entry := str(folder))
        try:
            yield
        finally:
            if entry in sys.path:
                sys.path.remove(entry)
            if entry not in sys.path:
                sys.path.append(entry)


def forget_code_in(folder: Path) -> None:
    """An unloaded model's modules may hold its weights."""
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")  # getattr would wake a lazy module
        if isinstance(file, str) and file.startswith(f"{folder}{os.sep}"):
            sys.modules.pop(name, None)
    for gone in [each for each in _folders.copy() if each.is_relative_to(folder)]:
        _folders.discard(gone)
        with suppress(ValueError):
            sys.path.remove(str(gone))


def _forget_namesakes(folder: Path) -> None:
    """Drops earlier models' modules of the same names, since many have a `utils.py`."""
    if not (earlier := _folders - {folder}):
        return
    for name in {entry.name.removesuffix(".py") for entry in folder.iterdir()} & {*sys.modules}:
        module = sys.modules[name]
        places = getattr(module, "__path__", None) or [getattr(module, "__file__", None) or ""]
        if any(Path(place).parent in earlier for place in places):
            for loaded in [key for key in list(sys.modules) if key.partition(".")[0] == name]:
                del sys.modules[loaded]


def split_name(text: str) -> tuple[str | None, str]:
    """The two parts of `[NAME=]SPEC`. A path may hold an equals sign too."""
    name, equals, spec = text.partition("=")
    return (name, spec) if equals and "/" not in name and not Path(text).exists() else (None, text)


def hook_model(specs: Sequence[str]) -> tuple[str | None, str | None]:
    """The first model's given name, and its file or folder, which a hook's `load` receives."""
    text = specs[0] if specs else os.environ.get("STORAGE_URI", "").removeprefix("file://")
    name, spec = split_name(text)
    path = Path(spec).expanduser()
    return name, str(path.absolute()) if spec and path.exists() else None
