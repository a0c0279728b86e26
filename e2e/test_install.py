"""The ways to install: as it comes, locked down, in halves, and without Helm."""

import pytest
import yaml

from e2e.cluster import CHART, INDEX, LABEL, ROOT, Release, predict, run, top

MEAN_COLOUR = """
import torch

def build():
    return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
"""

HOOK = """
class Preprocess:
    def postprocess(self, data, state, collect_custom_statistics_fn=None):
        return {{"{key}": int(data.argmax())}}
"""


def test_install_test_and_curl(release, tmp_path):
    release.install(f"--set=test.expectedLabel={LABEL}", predictor_tag="e2e")
    assert LABEL in release.test()
    assert top(release.follow_notes(tmp_path)) == (LABEL, INDEX)


def test_tls_and_api_key(release, namespace, tmp_path):
    key, certificate = tmp_path / "tls.key", tmp_path / "tls.crt"
    names = ",".join(f"DNS:{release.resource(s)}" for s in ("transformer", "predictor-headless"))
    run(
        *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=pixrelay"),
        *("-addext", f"subjectAltName={names}", "-keyout", key, "-out", certificate),
    )
    namespace.kubectl("create", "secret", "tls", "tls", f"--cert={certificate}", f"--key={key}")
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
    everything = namespace.helm(
        "template", "all", CHART, "--values", ROOT / "charts/everything.yaml"
    )
    # ServiceMonitor needs the Prometheus operator's definition.
    resources = [r for r in yaml.safe_load_all(everything) if r["kind"] != "ServiceMonitor"]
    apply = ("apply", "--server-side", "--dry-run=server", "--warnings-as-errors", "-f")
    namespace.kubectl(*apply, "-", input=yaml.safe_dump_all(resources))
    namespace.kubectl(*apply, ROOT / "k8s/pixrelay.yaml")
