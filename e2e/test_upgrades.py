"""What a team does after the first install."""

import json

import pytest

from e2e.cluster import INDEX, LABEL, ROOT, predict, run, top, wait_for
from e2e.load import no_failure

RELEASED = ROOT / "build/released"  # `make e2e-images` unpacks the last release there
SERVICES = ("transformer", "predictor")
NO_NODE = {service: {"nodeSelector": {"no": "node"}} for service in SERVICES}


def set_protocol(release, change):
    deployment = f"deploy/{release.resource('transformer')}"
    release.namespace.kubectl("set", "env", deployment, f"PREDICTOR_PROTOCOL{change}")
    release.settle("transformer")


def test_a_protocol_set_by_hand_outlasts_helm(release, helm, caller, record_property):
    release.install()
    set_protocol(release, "=v1")
    release.upgrade("--set=transformer.predictorProtocol=v2")
    release.settle("transformer")
    assert release.hop_in_use() == "v1"
    with no_failure(release, record_property):
        release.helm("rollback", release.name)
        release.settle("transformer")
    assert release.hop_in_use() == "v1"
    set_protocol(release, "-")
    assert release.hop_in_use() == "grpc-v2"


def test_a_typo_in_the_config_leaves_the_old_revision_whole(release, namespace):
    def config_maps():
        ours = f"app.kubernetes.io/instance={release.name},app.kubernetes.io/component=predictor"
        return namespace.kubectl("get", "configmaps", "--selector", ours, "-o", "name").split()

    def ready_pods():
        pods = release.pods("predictor").items()
        return {name for name, p in pods if any(s.ready for s in p.status.container_statuses or ())}

    release.install(values={"predictor": {"config": "version: 1"}, "drainDelay": 0})
    [old] = ready_pods()
    for typo in ("recipie: {}", "resipe: {}"):
        release.upgrade(f"--set-literal=predictor.config={typo}")
    namespace.kubectl("delete", "pod", old)
    wait_for("the old revision's new pod", lambda: ready_pods() - {old}, 90)
    release.upgrade("--set-literal=predictor.config=version: 1")
    release.settle("predictor")
    with release.forward("predictor") as address:
        assert top(predict(address)) == (LABEL, INDEX)
    release.upgrade()
    assert len(config_maps()) == 1


def test_a_key_is_changed_with_no_restart(release, namespace, caller, record_property):
    def change(key, extra_keys, sign, status):
        """Until every pod answers the key `sign` with `status`."""

        def is_seen(service):
            release.refresh_mounts()
            with release.forward(service) as address:
                curl = ("curl", "-so", "/dev/null", "-w", "%{http_code}", f"{address}/v1/models")
                return run(*curl, "-H", f"X-API-Key: {sign}") == status

        namespace.put_secret("keys", {"api-key": key} | extra_keys)
        wait_for("the new keys", lambda: all(map(is_seen, SERVICES)))

    namespace.put_secret("keys", {"api-key": "old"})
    release.install("--set=apiKey.secretName=keys")
    pods = [release.pods(service).keys() for service in SERVICES]
    with no_failure(release, record_property, key="old"):
        change("old", {"extra-keys": "new"}, "new", "200")
        change("new", {"extra-keys": "old\nsign"}, "sign", "200")
    with no_failure(release, record_property, key="new"):
        change("new", {}, "old", "401")
    assert pods == [release.pods(service).keys() for service in SERVICES]


@pytest.mark.parametrize("change", ["autoscaling.enabled=true", "replicas=null"])
def test_the_count_stays_when_others_take_it_over(release, helm, change):
    release.install("--set=predictor.replicas=3", values=NO_NODE, wait=False)
    for _ in range(2):
        release.install(f"--set=predictor.{change}", values=NO_NODE, wait=False)
        assert release.deployment("predictor").spec.replicas == 3
    release.scale("predictor", 2)
    release.install(f"--set=predictor.{change}", values=NO_NODE, wait=False)
    assert release.deployment("predictor").spec.replicas == 2


@pytest.mark.parametrize("setting", ["autoscaling.enabled=true", "replicas=null"])
def test_a_count_that_others_always_owned_outlasts_a_rollback(release, helm, setting):
    release.install(f"--set=predictor.{setting}", values=NO_NODE, wait=False)
    for count in (2, 3):
        release.scale("predictor", count)
        release.upgrade()
        assert release.deployment("predictor").spec.replicas == count
    for revision in ("2", "1"):
        release.helm("rollback", release.name, revision)
        assert release.deployment("predictor").spec.replicas == 3


def test_the_notes_warn_of_names_that_may_collide(release):
    release.install(values=NO_NODE, wait=False)
    assert "WARNING" not in release.upgrade("--set=predictor.replicas=2")
    assert "fullnameOverride" in release.upgrade(f"--set=fullnameOverride={'n' * 45}")


def test_from_the_last_release_and_back(release, namespace, helm, caller, record_property):
    def publishes_everything():
        ingress = json.loads(namespace.kubectl("get", "ingress", "--output=json"))["items"][0]
        paths = ingress["spec"]["rules"][0]["http"]["paths"]
        return ("/", "Prefix") in [(entry["path"], entry["pathType"]) for entry in paths]

    def settled_tags():
        for service in SERVICES:
            release.settle(service)
        pods = (pod for service in SERVICES for pod in release.pods(service).values())
        return [pod.spec.containers[0].image.rpartition(":")[2] for pod in pods]

    if "colour" not in namespace.kubectl("get", "configmaps"):
        folder = RELEASED / "tests/predictor/optimized_v1"
        namespace.kubectl("create", "configmap", "colour", f"--from-file={folder}")
    old, new = ["released", "released-no-torch"], ["e2e", "e2e-optimized"]
    tags = "--set=transformer.image.tag={},predictor.image.tag={}"
    release.helm(
        *("install", release.name, RELEASED / "charts/pixrelay", "--wait", tags.format(*old)),
        *(f"--set={setting}" for setting in namespace.settings),
        "--set=predictor.modelVolume.configMap.name=colour,predictor.config=version: 1",
        "--set=ingress.enabled=true",
    )
    set_protocol(release, "=v1")
    with no_failure(release, record_property, model="colour"):
        release.upgrade(tags.format(*new))
        assert settled_tags() == new
    assert release.hop_in_use() == "v1"
    assert not publishes_everything()
    set_protocol(release, "-")
    with no_failure(release, record_property, model="colour"):
        release.helm("rollback", release.name)
        assert settled_tags() == old
    assert release.hop_in_use() == "grpc-v2"
    assert publishes_everything()
