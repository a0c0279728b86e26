"""The ways to install: as it comes, locked down, in halves, and without Helm."""

import json
import ssl
import time
import zipfile
from functools import partial

import pytest
import yaml

from e2e.cluster import CHART, INDEX, LABEL, PHOTO, ROOT, Release, predict, run, top, wait_for

MEAN_COLOUR = """
import torch

def build():
    return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
"""

HANDLER = """
from transformers import ViTConfig
from ts.torch_handler.base_handler import BaseHandler

class Sizes(BaseHandler):
    def initialize(self, context):
        self.layers = ViTConfig().num_hidden_layers

    def handle(self, rows, context):
        return [{"bytes": len(row["body"]), "layers": self.layers} for row in rows]
"""

HOOK = """
class Preprocess:
    def postprocess(self, data, state, collect_custom_statistics_fn=None):
        return {{"{key}": int(data.argmax())}}
"""

WAIT_FOR_FILES = """
name: files
image: pixrelay-predictor:e2e
imagePullPolicy: IfNotPresent
command: [sh, -c, "until [ -e /models/done ]; do sleep 0.5; done"]
securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
volumeMounts: [{name: model, mountPath: /models}]
"""
CUP = [121, 6, 359, 273]  # as transformers' pipeline finds it


def test_install_test_and_curl(release, tmp_path):
    release.install(f"--set=test.expectedLabel={LABEL}", predictor_tag="e2e")
    assert LABEL in release.test()
    assert top(release.follow_notes(tmp_path)) == (LABEL, INDEX)
    if release.helm("version", "--short") >= "v4.2":
        assert not release.pods("test")


def test_the_default_image_runs_an_archive_and_has_transformers(release, namespace, tmp_path):
    manifest = {"runtime": "python", "model": {"modelName": "sizes", "handler": "sizes.py"}}
    with zipfile.ZipFile(tmp_path / "sizes.mar", "w") as archive:
        archive.writestr("MAR-INF/MANIFEST.json", json.dumps(manifest))
        archive.writestr("sizes.py", HANDLER)
    namespace.kubectl("create", "configmap", "archive", f"--from-file={tmp_path / 'sizes.mar'}")
    model = {"model": "/mnt/models/sizes.mar", "modelVolume": {"configMap": {"name": "archive"}}}
    release.install(predictor_tag="e2e", values={"predictor": model})
    with release.forward("transformer") as address:
        answer = run("curl", "-sS", "-T", PHOTO, f"http://{address}/predictions/sizes")
    assert json.loads(answer) == {"bytes": PHOTO.stat().st_size, "layers": 12}


def test_detr_from_the_default_images(release, namespace):
    """With the chart's own resources. An init container holds the pod until the files are in."""
    detr = {"model": "detr=/mnt/models/detr"}
    detr |= {"modelVolume": {"emptyDir": {}}, "initContainers": [yaml.safe_load(WAIT_FOR_FILES)]}
    release.install(predictor_tag="e2e", values={"predictor": detr}, wait=False)

    def waiting_pod():
        statuses = (
            (n, p.status.init_container_statuses) for n, p in release.pods("predictor").items()
        )
        return next((name for name, found in statuses if found and found[0].state.running), None)

    pod = wait_for("the init container", waiting_pod)
    namespace.kubectl("cp", "--container=files", ROOT / "build/detr", f"{pod}:/models/detr")
    namespace.kubectl("exec", "--container=files", pod, "--", "touch", "/models/done")
    for service in ("predictor", "transformer"):
        release.settle(service)
    with release.forward("transformer") as address:
        metadata = json.loads(run("curl", "-sS", f"http://{address}/v2/models/detr"))
        [[cup, *others]] = predict(address, "detr")["predictions"]
    assert (metadata["platform"], cup["label"]) == ("openvino", "cup")
    assert [*cup["box"].values()] == pytest.approx(CUP, abs=2)
    assert "spoon" in [entry["label"] for entry in others]


def test_tls_and_api_key(release, namespace, tmp_path):
    key, certificate = tmp_path / "tls.key", tmp_path / "tls.crt"
    names = ",".join(f"DNS:{release.resource(s)}" for s in ("transformer", "predictor-headless"))

    def issue_certificate():
        run(
            *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=pixrelay"),
            *("-addext", f"subjectAltName={names}", "-keyout", key, "-out", certificate),
        )
        namespace.put_secret("tls", {file.name: file.read_text() for file in (key, certificate)})

    issue_certificate()
    namespace.kubectl("create", "secret", "generic", "key", "--from-literal=api-key=sesame")
    release.install(
        values={
            "tls": {"secretName": "tls", "caKey": "tls.crt"},
            "apiKey": {"secretName": "key"},
            "networkPolicy": {"enabled": True},
            "test": {"expectedLabel": LABEL},
        }
    )
    assert LABEL in release.test()
    assert top(release.follow_notes(tmp_path)) == (LABEL, INDEX)
    for service in ("transformer", "predictor"):
        with release.forward(service) as address:
            curl = ("curl", "-sk", "-o", tmp_path / "reply", "-w", "%{http_code}")
            assert run(*curl, f"https://{address}/v1/models") == "401"

    def is_renewed(service):
        release.refresh_mounts()
        with release.forward(service) as address:
            host, port = address.split(":")
            return ssl.get_server_certificate((host, port)) == certificate.read_text()

    issue_certificate()
    for service in ("transformer", "predictor"):
        wait_for("the new certificate", partial(is_renewed, service))
    time.sleep(5)  # until the hop has connections that trust it
    assert top(release.follow_notes(tmp_path)) == (LABEL, INDEX)


def test_halves_and_own_files(release, namespace, tmp_path):
    """A predictor alone with a model from a volume, then a transformer that is pointed at it."""
    namespace.kubectl("create", "configmap", "model", f"--from-literal=colour.py={MEAN_COLOUR}")
    (tmp_path / "labels").write_text("blue\ngreen\nred\n")
    (tmp_path / "config").write_text("version: 1\nrecipe: {channels: BGR}\n")
    release.install(
        "--set=transformer.enabled=false",
        "--set=predictor.model=/mnt/models/colour.py:build,predictor.modelName=colour",
        "--set=predictor.modelVolume.configMap.name=model,predictor.args={--engine,torch}",
        f"--set-file=predictor.classLabels={tmp_path / 'labels'}",
        f"--set-file=predictor.config={tmp_path / 'config'}",
        "--set=test.expectedLabel=green",
        predictor_tag="e2e",
    )
    assert top(release.follow_notes(tmp_path)) == ("red", 2)
    with pytest.raises(AssertionError, match="Failed"):
        release.test()

    front = Release(namespace, "front")
    try:
        for key in ("first", "second"):
            (tmp_path / "hook").write_text(HOOK.format(key=key))
            front.install(
                "--set=predictor.enabled=false,drainDelay=0",
                f"--set=transformer.predictorHost={release.resource('predictor-headless')}:8081",
                f"--set-file=transformer.preprocess={tmp_path / 'hook'}",
            )
            front.settle("transformer")
            with front.forward("transformer") as address:
                assert predict(address, "colour") == {"predictions": [{key: 2}]}
    finally:
        front.uninstall()


def test_the_api_server_accepts_every_resource(namespace):
    # A dry run makes no account, and a pod needs one that exists.
    values = f"--values={ROOT / 'charts/everything.yaml'}", "--set=serviceAccountName=default"
    everything = namespace.helm("template", "all", CHART, *values)
    undefined = ("ServiceMonitor", "PrometheusRule", "HTTPRoute")  # without their operators
    resources = [r for r in yaml.safe_load_all(everything) if r["kind"] not in undefined]
    apply = ("apply", "--server-side", "--dry-run=server", "--warnings-as-errors", "-f")
    namespace.kubectl(*apply, "-", input=yaml.safe_dump_all(resources))
    namespace.kubectl(*apply, ROOT / "k8s/pixrelay.yaml")
