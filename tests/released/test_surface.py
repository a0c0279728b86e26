"""What programs and stored files rely on is all still there."""

import json
import subprocess
import sys

import pytest
import yaml

from tests.support.requests import ok, png
from tests.support.services import ROOT, environment, running

SURFACE = """
import inspect, json, pixrelay
from pixrelay.cli import pixrelay as group

found = []
for command in group.list_commands(None):
    for option in group.get_command(None, command).params:
        variables = option.envvar if isinstance(option.envvar, list) else [option.envvar]
        for word in (*option.opts, *variables, *getattr(option.type, "choices", ())):
            found.append(f"{command} {option.name} {word}")
        found.append(f"{command} {option.name} = {option.default}")
for name in pixrelay.__all__:
    kind = getattr(pixrelay, name)
    found += [f"{name} is {base.__name__}" for base in kind.__mro__]
    for member, value in inspect.getmembers(kind):
        if member[0] != "_" or member.endswith(("init__", "enter__", "exit__")):
            found.append(f"{name}.{member}")
            if inspect.isfunction(value) or inspect.ismethod(value):
                for place, argument in enumerate(inspect.signature(value).parameters.values()):
                    place = "keyword" if argument.kind is argument.KEYWORD_ONLY else place
                    found.append(f"{name}.{member} {place} {argument.name}={argument.default}")
print(json.dumps(found))
"""


def test_flags_variables_defaults_and_python_names(released):
    old, new = (
        set(json.loads(subprocess.check_output([sys.executable, "-c", SURFACE], env=env)))
        for env in (environment(released), environment())
    )
    assert {"serve predictor_protocol PREDICTOR_PROTOCOL", "Client.predict keyword top_k=5"} <= old
    assert old - new == set()


def leaves(value, path=""):
    if path.endswith(".type") and isinstance(value, list):  # each that a schema admits must stay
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
    # With this request, a rollout can't be scheduled on a node of two CPUs.
    assert old - new <= {".predictor.resources.requests.cpu = 500m"}


def test_its_optimized_folder_and_config_file_open(released_tree, released):
    folder = released_tree / "tests/predictor/optimized_v1"
    (config := released_tree / "config.yaml").write_text(
        "version: 1\nlabels: [a, b, c]\nrecipe: {channels: BGR}"
    )

    def served(env):
        with running("predictor", "--model", f"m={folder}", "--config", config, env=env) as front:
            answer = ok(front.http.post("/serve/m", content=png("blue")))
            return answer, ok(front.http.get("/v2/models/m"))

    answer, metadata = served(None)
    assert answer[0]["label"] == "a"
    del metadata["properties"]["digest"], metadata["properties"]["build"]  # these are added
    assert (answer, metadata) == served(released)


@pytest.mark.parametrize("file", ["tests/data/config_v1.yaml", "examples/tabular/config.yaml"])
def test_the_config_files_that_our_tests_open_are_the_released_ones(released_tree, file):
    assert (ROOT / file).read_bytes() == (released_tree / file).read_bytes()
