"""The flags, variables, defaults, Python names and chart values of the last release's manual."""

import json
import re
import subprocess
import sys

import pytest
import yaml

from tests.support.services import ROOT, environment

# It prints each fact about the interface, with the word by which the manual would name it.
SURFACE = """
import inspect, json, pixrelay
from pixrelay.cli import pixrelay as group

found = {}
for command in group.list_commands(None):
    for option in group.get_command(None, command).params:
        variables = option.envvar if isinstance(option.envvar, list) else [option.envvar]
        words = *option.opts, *option.secondary_opts, *filter(None, variables)
        for flag in option.opts:
            for word in (*words, *getattr(option.type, "choices", ())):
                found[f"{command} {flag} {word}"] = flag
            # Such a setting's real default depends on the machine, and is not the one shown.
            if "If unset" not in (getattr(option, "help", None) or ""):
                found[f"{command} {flag} = {option.default}"] = flag
for name in pixrelay.__all__:
    kind = getattr(pixrelay, name)
    found |= {f"{name} is {base.__name__}": base.__name__ for base in kind.__mro__}
    for member, value in inspect.getmembers(kind):
        if member[0] != "_" or member.endswith(("init__", "enter__", "exit__")):
            found[f"{name}.{member}"] = word = name if member[0] == "_" else member
            if inspect.isfunction(value) or inspect.ismethod(value):
                for place, argument in enumerate(inspect.signature(value).parameters.values()):
                    place = "keyword" if argument.kind is argument.KEYWORD_ONLY else place
                    # The manual leaves the defaults of predict's options to the task.
                    default = "" if member == "predict" else f"={argument.default}"
                    found[f"{name}.{member} {place} {argument.name}{default}"] = word
print(json.dumps(found))
"""


def test_flags_variables_defaults_and_python_names(released_tree, released):
    old, new = (
        json.loads(subprocess.check_output([sys.executable, "-c", SURFACE], env=env))
        for env in (environment(released), environment())
    )
    pages = [released_tree / "README.md", *released_tree.glob("docs/*.md")]
    words = {word for page in pages for word in re.findall(r"[\w-]+", page.read_text())}
    documented = {fact for fact, word in old.items() if word in words}
    assert documented >= {
        "serve --predictor-protocol PREDICTOR_PROTOCOL",
        "predict --concurrency = 8",
        "Client.predict keyword top_k",
    }
    assert documented - new.keys() == set()


def leaves(value, path=""):
    if path.endswith((".type", ".enum")) and isinstance(value, list):  # each must still be admitted
        return {f"{path} = {each}" for each in value}
    if not isinstance(value, dict) or not value:
        return {f"{path} = {value}"}
    return set().union(*(leaves(inner, f"{path}.{key}") for key, inner in value.items()))


@pytest.mark.parametrize("file", ["values.yaml", "values.schema.json"])
def test_chart_values(released_tree, file):
    old, new = (
        leaves(yaml.safe_load((root / "charts/pixrelay" / file).read_text()))
        for root in (released_tree, ROOT)
    )
    assert len(old) > 50
    assert old - new == set()


@pytest.mark.parametrize("file", ["tests/data/config_v1.yaml", "examples/tabular/config.yaml"])
def test_the_config_files_that_our_tests_open_are_the_released_ones(released_tree, file):
    assert (ROOT / file).read_bytes() == (released_tree / file).read_bytes()
