"""The chart with a real Prometheus and a real Traefik, which run beside the tests."""

import json
import shutil
import subprocess
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from urllib.parse import quote

import pytest
import yaml

from e2e.cluster import CHART, INDEX, LABEL, MODEL, PHOTO, ROOT, predict, top, wait_for
from pixrelay.process.ports import free_ports

PUBLIC = ["/", "/docs", "/openapi.json", "/static/playground.js", "/ping", "/v1/models", "/v2"]
PUBLIC += ["/v2/health/ready", f"/v2/models/{MODEL}"]
PRIVATE = [("GET", "metrics"), ("POST", "v2/repository/index")]
# Other spellings of the root, which a proxy and the server might read differently.
DETOURS = ["//", "/./", "/v1/../", "/v1/%2e%2e/", "/v1/..%2f", "/static/..%2f", "/v2/models/../../"]
# Copies of the image's model, which evict each other.
MOUNTS = [{"name": "repository", "mountPath": "/repository"}]
COPY = f"for m in {MODEL} twin; do mkdir /repository/$m && cp -r /opt/model /repository/$m/1; done"
TWO_LAZY_MODELS = {
    "modelRepository": "/repository",
    "modelControl": "lazy",
    "maxLoadedModels": 1,
    "volumes": [{"name": "repository", "emptyDir": {}}],
    "volumeMounts": MOUNTS,
    "initContainers": [
        {
            "name": "copy",
            "image": "pixrelay-predictor:e2e-optimized",
            "command": ["sh", "-ec", COPY],
            "volumeMounts": MOUNTS,
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"]},
            },
        }
    ],
}


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


@contextmanager
def started(*command):
    with subprocess.Popen(command) as process:
        try:
            yield
        finally:
            process.kill()


def fetch(url, *options):
    """None until it answers with 200."""
    done = subprocess.run(("curl", "-sfm", "60", *options, url), capture_output=True)
    return None if done.returncode else json.loads(done.stdout)


def queries(namespace, predictor):
    """The dashboard's, and the one that the KEDA example scales on."""
    for panel in json.loads((CHART / "files/dashboard.json").read_text())["panels"]:
        for target in panel["targets"]:
            query = target["expr"].replace("$namespace", namespace).replace("$job", ".+")
            yield query.replace("$__rate_interval", "1m")
    [trigger] = yaml.safe_load((ROOT / "k8s/keda.yaml").read_text())["spec"]["triggers"]
    query = trigger["metadata"]["query"]
    yield query.replace("default", namespace).replace("pixrelay-predictor", predictor)


@needs("prometheus")
def test_prometheus_has_data_for_every_query_and_alert(release, namespace, tmp_path):
    release.install("--set=drainDelay=0", values={"predictor": TWO_LAZY_MODELS})
    only_rules = "--set=prometheusRule.enabled=true", "--show-only=templates/prometheusrule.yaml"
    rules = yaml.safe_load(release.helm("template", release.name, CHART, *only_rules))["spec"]
    (tmp_path / "rules.yaml").write_text(json.dumps(rules))
    [port] = free_ports(1)
    api = f"http://127.0.0.1:{port}/api/v1"

    def values(query):
        found = fetch(f"{api}/query?query={quote(query)}")
        return found and [row for row in found["data"]["result"] if row["value"][1] != "NaN"]

    with ExitStack() as stack:
        addresses, targets = {}, []
        for service in ("transformer", "predictor"):  # with the labels that the operator sets
            addresses[service] = stack.enter_context(release.forward(service))
            [pod] = release.pods(service)
            labels = {"namespace": namespace.name, "job": release.resource(service), "pod": pod}
            targets.append({"targets": [addresses[service]], "labels": labels})
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": ["rules.yaml"],
            "scrape_configs": [{"job_name": "pods", "static_configs": targets}],
        }
        (tmp_path / "config.yaml").write_text(json.dumps(config))
        files = f"--config.file={tmp_path}/config.yaml", f"--storage.tsdb.path={tmp_path}/data"
        stack.enter_context(started("prometheus", *files, f"--web.listen-address=127.0.0.1:{port}"))

        def ask_both():
            return all(predict(addresses["transformer"], model) for model in ("twin", MODEL))

        for query in queries(namespace.name, release.resource("predictor")):
            wait_for(query, lambda q=query: ask_both() and values(q), 60)
        assert not values("ALERTS")

        def is_alarmed():
            url = f"http://{addresses['transformer']}/v1/models/{MODEL}:predict"
            fetch(url, "--data-binary", f"@{PHOTO}")
            alerts = {row["metric"]["alertname"] for row in values("ALERTS")}
            return alerts >= {"PixrelayErrors", "PixrelayNoPredictor"}

        release.scale("predictor", 0)
        wait_for("the alerts", is_alarmed, 90)
        [group] = fetch(f"{api}/rules")["data"]["groups"]
        assert [rule["health"] for rule in group["rules"]] == ["ok"] * 5


def status(port, method, path):
    """Through Traefik, with the path sent exactly as it is written."""
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request(method, path, headers={"Host": "photos.test"})
        return connection.getresponse().status


@needs("traefik")
def test_traefik_publishes_the_models_but_not_metrics_or_control(release, namespace, tmp_path):
    # Traefik runs outside the cluster, from where it can reach a node but maybe not a pod.
    by_node = {"traefik.ingress.kubernetes.io/service.nodeportlb": "true"}
    release.install(
        "--set=ingress.enabled=true,ingress.host=photos.test",
        values={"transformer": {"service": {"type": "NodePort", "annotations": by_node}}},
    )
    (photo := tmp_path / "photo.jpg").write_bytes(PHOTO.read_bytes().ljust(10_000_000, b"\0"))
    [port] = free_ports(1)
    url = f"http://127.0.0.1:{port}/v1/models/{MODEL}:predict"
    with started(
        *("traefik", "--global.checkNewVersion=false", "--global.sendAnonymousUsage=false"),
        f"--entryPoints.web.address=127.0.0.1:{port}",
        f"--providers.kubernetesIngress.namespaces={namespace.name}",
    ):
        options = "-H", "Host: photos.test", "--data-binary", f"@{photo}"
        assert top(wait_for("a route", lambda: fetch(url, *options), 60)) == (LABEL, INDEX)
        assert {path: status(port, "GET", path) for path in PUBLIC} == dict.fromkeys(PUBLIC, 200)
        for method, path in PRIVATE:
            assert status(port, method, f"/{path}") == 404
            for detour in DETOURS:
                assert status(port, method, detour + path) in (400, 404), detour + path

        release.upgrade("--set=ingress.paths={/}")
        wait_for("every path", lambda: all(status(port, m, f"/{p}") == 200 for m, p in PRIVATE), 60)
