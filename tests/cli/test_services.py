"""The three commands that run services: their settings, and their processes."""

import os
import signal
import socket
from dataclasses import fields

import click
import psutil
import pytest
import yaml

from pixrelay.cli import pixrelay as group
from pixrelay.cli import services
from pixrelay.process import cgroups
from pixrelay.settings import PredictorSettings, TransformerSettings
from tests.support.calls import PROTOCOLS, metric, send
from tests.support.services import ROOT, environment, run, running, transformer_for, wait_until
from tests.support.theatre import pictures

ROW = [1, 2, 3]
ANY_PORTS = ("--http-port", 0, "--grpc-port", 0)


@pytest.fixture
def parse(monkeypatch):
    for name in os.environ.keys() - environment().keys():
        monkeypatch.delenv(name)

    def parse(command, *args, **variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            parent = group.make_context("pixrelay", [])
            return getattr(services, command).make_context(command, list(args), parent).params

    return parse


@pytest.mark.parametrize(
    ("command", "kind"), [("predictor", PredictorSettings), ("transformer", TransformerSettings)]
)
def test_every_setting_is_a_flag_its_underscore_spelling_and_a_variable(parse, command, kind):
    for setting in fields(kind):
        name, accepts = setting.name, setting.metadata["type"]
        if accepts is bool:
            text = str(not setting.default)
        elif choices := getattr(accepts, "choices", ()):
            text = next(choice for choice in choices if choice != setting.default)
        elif getattr(accepts, "max", None) == 1:
            text = "0.7"
        else:
            text = __file__ if getattr(accepts, "exists", False) else "7"
        value = parse(command, f"--{name.replace('_', '-')}", text)[name]
        assert value != parse(command)[name], name
        assert value == parse(command, f"--{name}={text}")[name], name
        assert value == parse(command, **{f"PIXRELAY_{name.upper()}": text})[name], name


@pytest.mark.parametrize(
    ("text", "size"),
    [("4096", 4096), ("512Mi", 2**29), ("1GiB", 2**30), ("1.5 GB", 15 * 10**8), ("2g", 2 * 10**9)],
)
def test_a_size_may_have_a_unit(parse, text, size):
    for name in ("memory_limit", "max_body_bytes", "max_buffered_bytes", "max_decode_bytes"):
        assert parse("predictor", f"--{name}={text}")[name] == size


@pytest.mark.parametrize("text", ["0", "512m", "-1Gi", "1,5GB", "much"])
def test_a_size_that_is_none_or_ambiguous_is_refused(parse, text):
    with pytest.raises(click.BadParameter, match="512Mi or 1GiB"):
        parse("predictor", f"--memory-limit={text}")


@pytest.mark.parametrize("text", ["a b", "a:b"])
def test_a_variable_names_several_key_files(parse, text):
    files = parse("predictor", PIXRELAY_API_KEY_FILE=text)["api_key_file"]
    assert [file.name for file in files] == ["a", "b"]


def test_kserves_names_work_and_a_flag_wins(parse):
    old = {"PREDICTOR_HOST": "a", "PREDICTOR_GRPC_HOST": "b", "PREDICTOR_PROTOCOL": "v1"}
    values = parse("transformer", **old)
    assert [values[name.lower()] for name in old] == ["a", "b", "v1"]
    assert parse("transformer", PIXRELAY_PREDICTOR_HOST="c", **old)["predictor_host"] == "c"
    assert parse("transformer", "--protocol", "v2", **old)["predictor_protocol"] == "v2"
    assert parse("transformer", "--predictor_use_ssl")["predictor_tls"]


@pytest.mark.parametrize(
    ("args", "env", "named"),
    [
        ("predictor --http-port eighty", {}, "--http-port"),
        ("predictor", {"PIXRELAY_MAX_BATCH_SIZE": 0}, "--max-batch-size"),
        ("predictor --request-timeout inf", {}, "--request-timeout"),
        ("predictor --drain-delay nan", {}, "--drain-delay"),
        ("predictor --api-key=", {}, "--api-key"),
        ("predictor --api-key=é", {}, "--api-key"),
        ("predictor --tls-cert README.md", {}, "--tls-key"),
        ("transformer", {"PREDICTOR_PROTOCOL": "v3"}, "--predictor-protocol"),
        ("transformer", {}, "--predictor-host"),
        ("transformer --workers 2 --predictor-host 127.0.0.1:x", {}, "--predictor-host"),
        ("transformer --predictor-host 127.0.0.1:1 --forward-header Host", {}, "--forward-header"),
        ("serve --model missing.pt2", {}, "missing.pt2"),
    ],
)
def test_a_bad_value_is_one_line(args, env, named):
    command, *flags = args.split()
    done = run(command, *ANY_PORTS, *flags, env=env, timeout=60)
    (line,) = done.stderr.splitlines()
    assert done.returncode in (1, 2)
    assert named in line


@pytest.mark.parametrize("flag", ["--http-port", "--grpc-port"])
@pytest.mark.parametrize("command", ["predictor", "serve"])
def test_a_port_in_use_is_one_line(command, flag):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        done = run(command, *ANY_PORTS, flag, taken.getsockname()[1], timeout=60)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, f"choose another {flag}" in line) == (1, True)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("victim", "number", "status"),
    [
        ("all", signal.SIGINT, 0),  # as a terminal sends Ctrl-C
        ("parent", signal.SIGKILL, -signal.SIGKILL),
        ("predictor", signal.SIGKILL, 1),
        ("transformer", signal.SIGKILL, 1),
    ],
)
def test_serves_processes_end_together(colours, victim, number, status):
    with running("serve", "--model", colours, "--workers", 1) as served:
        assert send(served, "v2", "colours", pictures([ROW])).rows == [ROW]
        parent = psutil.Process(served.process.pid)
        predictor, transformer = sorted(
            parent.children(),
            key=lambda child: any(
                c.laddr.port == served.http_port for c in child.net_connections()
            ),
        )
        family = {"parent": parent, "predictor": predictor, "transformer": transformer}
        for name in family if victim == "all" else [victim]:
            family[name].send_signal(number)
        assert served.process.wait(60) == status
        wait_until(lambda: has_ended(predictor) and has_ended(transformer), "the children's end")
        assert "Traceback" not in served.log


def test_workers_share_the_ports_and_their_metrics(colours):
    with running("serve", "--model", colours, "--workers", 2) as served:
        wait_until(lambda: served.log.count("is ready") == 2, "both workers")
        for protocol in PROTOCOLS * 8:  # each on a new connection
            assert send(served, protocol, "colours", pictures([ROW])).status == 200
        assert metric(served, "requests_total") == 24
        assert served.stop() == 0


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/pod/one", {"pod/cpu.max": "150000 100000", "pod/one/cpu.max": "max 100000"}, [1.5]),
        ("0::/seen/from/outside", {"cpu.max": "50000 100000"}, [0.5]),
        (
            "3:cpu,cpuacct:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "300", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            [3],
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, []),
    ],
)
def test_quotas_are_read_from_either_cgroup_version(in_cgroup, membership, files, quotas):
    in_cgroup(membership, files)
    assert cgroups.cpu_quotas() == quotas


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/", {"memory.max": "max"}, None),
        ("0::/pod/one", {"pod/memory.max": "900", "pod/one/memory.max": "700"}, 700),
        ("4:memory:/seen/from/outside", {"memory/memory.limit_in_bytes": "500"}, 500),
        ("4:memory:/", {"memory/memory.limit_in_bytes": "9223372036854771712"}, None),
    ],
)
def test_so_is_the_memory_limit(in_cgroup, membership, files, limit):
    in_cgroup(membership, files)
    assert cgroups.memory_limit() == limit


@pytest.fixture
def in_cgroup(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "CGROUPS", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")

    def write(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


ON_A_LARGE_NODE = """
import os, signal, threading
from dataclasses import fields
from pathlib import Path
from pixrelay.process import cgroups

cgroups.CGROUPS = Path(__file__).parent
cgroups.MEMBERSHIP = cgroups.CGROUPS / "membership"
os.sched_getaffinity = lambda _: range(64)
signal.signal(signal.SIGUSR1, lambda *_: print("threads:", threading.enumerate(), flush=True))
"""


def test_pools_follow_the_cpu_limit_and_not_the_node(colours, tmp_path):
    files = {"sitecustomize.py": ON_A_LARGE_NODE, "membership": "0::/", "cpu.max": "250 100"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with running("predictor", "--model", colours, env={"PYTHONPATH": tmp_path}) as predictor:
        assert send(predictor, "v1", "colours", pictures([ROW] * 256)).status == 200
        predictor.process.send_signal(signal.SIGUSR1)
        wait_until(lambda: predictor.status("/") and "threads:" in predictor.log, "the threads")
        # Three lanes may be busy at once, and as many may be on their way back to the pool.
        assert 1 <= predictor.log.count("pixrelay-lane") <= 6
        assert 1 <= predictor.log.count("decode_") <= 3


def test_workers_are_no_more_than_the_memory_limit_has_room_for(colours, tmp_path):
    files = {"sitecustomize.py": ON_A_LARGE_NODE, "membership": "0::/", "memory.max": str(2 << 30)}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with (
        running("predictor", "--model", colours) as predictor,
        transformer_for(predictor, "v2", env={"PYTHONPATH": tmp_path}) as front,
    ):
        assert len(psutil.Process(front.process.pid).children()) == 2


def test_kserves_zero_workers_are_the_default(colours):
    with running("serve", "--model", colours, "--workers", 0) as served:
        assert send(served, "v1", "colours", pictures([ROW])).status == 200


def test_a_cache_that_cannot_be_written_is_not_blamed_on_the_network(tmp_path):
    (blocked := tmp_path / "file").touch()
    done = run("check", "--model", "timm/resnet18.a1_in1k", env={"HF_HUB_CACHE": blocked / "hub"})
    assert (done.returncode, str(blocked) in done.stderr) == (1, True)
    assert "network" not in done.stderr


def test_the_inference_service_takes_what_kserves_controller_adds(parse):
    example = yaml.safe_load((ROOT / "k8s/inferenceservice.yaml").read_text())["spec"]
    [front], [back] = (example[part]["containers"] for part in ("transformer", "predictor"))
    added = "--model_name", "resnet18", "--predictor_host", "a.b", "--http_port", "8080"
    variables = {entry["name"]: entry["value"] for entry in front["env"]}
    for changed, protocol in (({}, "v2"), ({"PREDICTOR_PROTOCOL": "v1"}, "v1")):
        values = parse("transformer", *front["args"], *added, **variables | changed)
        assert (values["predictor_protocol"], values["model_name"]) == (protocol, "resnet18")
    assert parse("predictor", *back["args"])["model_name"] == "resnet18"
