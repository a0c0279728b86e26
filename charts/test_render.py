"""What the chart renders. Needs helm but no cluster: `make check-chart`."""

import importlib
import json
import os
import pkgutil
import re
import subprocess
import tomllib
from dataclasses import fields
from pathlib import Path

import pytest
import yaml

from pixrelay.fronts import http
from pixrelay.model.overrides import read_recipe_flag
from pixrelay.settings import PredictorSettings, TransformerSettings, size

ROOT = Path(__file__).parent.parent
CHART = ROOT / "charts/pixrelay"
EVERYTHING = f"--values={ROOT / 'charts/everything.yaml'}"
ROLE = "serviceAccount.annotations.role=r"


def template(*args, release="pixrelay"):
    command = (os.environ.get("HELM", "helm"), "template", release, CHART, *args)
    return subprocess.run(command, capture_output=True, text=True)


def render(*args, **options):
    done = template(*args, **options)
    assert done.returncode == 0, done.stderr
    return {(r["kind"], r["metadata"]["name"]): r for r in yaml.safe_load_all(done.stdout)}


def pod(resources, service):
    return resources["Deployment", f"pixrelay-{service}"]["spec"]["template"]


def variables(resources, service):
    return pod(resources, service)["spec"]["containers"][0]["env"]


def test_the_defaults_need_no_controller_or_definition():
    kinds = {kind for kind, _ in render("--skip-tests")}
    assert kinds == {"ConfigMap", "Deployment", "Service", "PodDisruptionBudget"}


@pytest.mark.parametrize(
    ("service", "settings"),
    [("transformer", TransformerSettings), ("predictor", PredictorSettings)],
)
def test_every_variable_is_a_setting(service, settings):
    names = {entry["name"] for entry in variables(render(EVERYTHING), service)}
    ours = {name.removeprefix("PIXRELAY_").lower() for name in names if "PIXRELAY_" in name}
    assert "tls_cert" in ours
    assert ours <= {field.name for field in fields(settings)}


def test_the_task_is_set_only_when_it_is_given():
    before, after = render(), render("--set=predictor.task=raw")
    added = [e for e in variables(after, "predictor") if e not in variables(before, "predictor")]
    assert added == [{"name": "PIXRELAY_TASK", "value": "raw"}]
    assert "PIXRELAY_TASK" not in {entry["name"] for entry in variables(before, "predictor")}
    assert pod(after, "transformer") == pod(before, "transformer")


@pytest.mark.parametrize("service", ["transformer", "predictor"])
@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("--set={}.recipe=imagenet", "imagenet"),
        ("--set-literal={}.recipe={{size: 112, mean: 0.5}}", {"size": "112", "mean": "0.5"}),
        ("--set={}.recipe.size=112", {"size": "112"}),
        ('--set-json={}.recipe={{"mean": [0.5, 0.4, 0.3]}}', {"mean": ["0.5", "0.4", "0.3"]}),
        ("--set-json={}.recipe={{}}", {}),
        ("--set={}.recipe=", None),
    ],
)
def test_a_recipe_reaches_its_service_as_text_or_as_a_map(service, setting, expected):
    resources = render(setting.format(service))
    for each in ("transformer", "predictor"):
        values = {entry["name"]: entry.get("value") for entry in variables(resources, each)}
        read = read_recipe_flag(TransformerSettings(recipe=values.get("PIXRELAY_RECIPE")))
        assert read == (expected if each == service else None)


def test_a_users_variable_replaces_the_charts():
    env = variables(render(EVERYTHING), "transformer")
    assert [entry["value"] for entry in env if entry["name"] == "PREDICTOR_PROTOCOL"] == ["v1"]


def test_a_file_arrives_unchanged_and_rolls_only_its_service(tmp_path):
    text = '  # {{ .Values }} <é> "q" \\n\n\tx: y  \n---\n\n'
    (tmp_path / "hook").write_text(text)
    before, after = render(), render(f"--set-file=transformer.preprocess={tmp_path / 'hook'}")
    name = pod(after, "transformer")["spec"]["volumes"][-1]["configMap"]["name"]
    assert after["ConfigMap", name]["data"] == {"preprocess.py": text}
    (tmp_path / "hook").write_text(text + "#")
    assert ("ConfigMap", name) not in render(
        f"--set-file=transformer.preprocess={tmp_path / 'hook'}"
    )
    assert pod(before, "predictor") == pod(after, "predictor")


@pytest.mark.parametrize("setting", ["autoscaling.enabled=true", "replicas=null"])
def test_others_may_own_the_replicas(setting):
    resources = render(f"--set=predictor.{setting}")
    assert "replicas" not in resources["Deployment", "pixrelay-predictor"]["spec"]
    assert resources["Deployment", "pixrelay-transformer"]["spec"]["replicas"] == 1


def test_helm_lists_no_variable_for_the_protocol():
    resources = render("--set=transformer.predictorProtocol=v2")
    [container] = pod(resources, "transformer")["spec"]["containers"]
    assert "PREDICTOR_PROTOCOL" not in {entry["name"] for entry in container["env"]}
    name = container["envFrom"][0]["configMapRef"]["name"]
    assert resources["ConfigMap", name]["data"] == {"PREDICTOR_PROTOCOL": "v2"}


def test_a_users_own_key_is_not_overruled_by_the_secrets_file():
    own = '--set-json=transformer.env=[{"name": "PIXRELAY_API_KEY", "value": "own"}]'
    resources = render("--set=apiKey.secretName=key", own)
    for service, has_file in (("transformer", False), ("predictor", True)):
        names = {entry["name"] for entry in variables(resources, service)}
        assert ("PIXRELAY_API_KEY" in names, "PIXRELAY_API_KEY_FILE" in names) == (True, has_file)


@pytest.mark.parametrize(
    ("settings", "group"),
    [
        ("replicas=1", None),
        ("cacheVolume.persistentVolumeClaim.claimName=c", 10001),
        ("cacheVolume.persistentVolumeClaim.claimName=c,podSecurityContext.fsGroup=7", 7),
        ("cacheVolume.persistentVolumeClaim.claimName=c,openShift=true", None),
    ],
)
def test_a_fresh_claim_can_be_written(settings, group):
    context = pod(render(f"--set=predictor.{settings}"), "predictor")["spec"]["securityContext"]
    assert (context.get("fsGroup"), context["runAsNonRoot"]) == (group, True)


@pytest.mark.parametrize(
    ("settings", "image"),
    [
        ("imageRegistry=", "all/pixrelay-predictor:1"),
        ("imageRegistry=own", "own/pixrelay-predictor:1"),
    ],
)
def test_the_global_registry_gives_way_to_the_charts(settings, image):
    resources = render(f"--set-string=global.imageRegistry=all,predictor.image.tag=1,{settings}")
    assert pod(resources, "predictor")["spec"]["containers"][0]["image"] == image


def test_what_platform_teams_add():
    resources = render(EVERYTHING)
    assert {r["metadata"]["labels"]["owner"] for r in resources.values()} == {"vision"}
    assert resources["ConfigMap", "extra"]["data"] == {"of": "pixrelay"}
    template = pod(resources, "transformer")
    assert template["metadata"]["labels"]["app.kubernetes.io/name"] == "pixrelay"
    spec = template["spec"]
    containers = spec["initContainers"] + spec["containers"]
    assert [container["name"] for container in containers] == ["first", "transformer", "beside"]
    assert containers[1]["image"].endswith(f"@sha256:{'0' * 64}")
    assert containers[1]["envFrom"][-1] == {"secretRef": {"name": "more"}}
    first, *others = (r["backendRefs"] for r in resources["HTTPRoute", "pixrelay"]["spec"]["rules"])
    assert first == [{"name": "pixrelay-transformer", "port": 8080}]
    assert all(backends == first for backends in others)


@pytest.mark.parametrize(
    ("settings", "made", "accounts"),
    [
        (ROLE, "pixrelay", (None, "pixrelay")),
        (f"{ROLE},serviceAccount.create=true", "pixrelay", (None, "pixrelay")),
        (f"{ROLE},serviceAccountName=own", "own", (None, "own")),
        ("serviceAccount.create=true", "pixrelay", ("pixrelay", "pixrelay")),
        ("serviceAccountName=own", None, ("own", "own")),
    ],
)
def test_only_the_predictor_gets_an_accounts_cloud_role(settings, made, accounts):
    resources = render(f"--set={settings}")
    assert [name for kind, name in resources if kind == "ServiceAccount"] == [made] * bool(made)
    if "role" in settings:
        assert resources["ServiceAccount", made]["metadata"]["annotations"] == {"role": "r"}
    specs = (pod(resources, service)["spec"] for service in ("transformer", "predictor"))
    assert tuple(spec.get("serviceAccountName") for spec in specs) == accounts
    assert resources["Pod", "pixrelay-test"]["spec"].get("serviceAccountName") == accounts[0]


def test_a_proxy_waits_longer_than_we_do():
    resources = render(EVERYTHING, "--set=requestTimeout=300")
    rules = resources["HTTPRoute", "pixrelay"]["spec"]["rules"]
    assert {rule["timeouts"]["request"] for rule in rules} == {"305s"}
    annotations = resources["Ingress", "pixrelay"]["metadata"]["annotations"]
    assert annotations["nginx.ingress.kubernetes.io/proxy-read-timeout"] == "305"


def served_paths():
    """A path for each route of the server, so that a new route is checked too."""
    names = (f"{http.__name__}.{module.name}" for module in pkgutil.iter_modules(http.__path__))
    routes = (r for name in names for r in getattr(importlib.import_module(name), "ROUTES", ()))
    return {re.sub(r"\{.*?\}", "x", route.path) for route in routes}


def published_paths(value, *args):
    """Those of the server's paths that the Ingress or the HTTPRoute lets through."""
    resources = render(EVERYTHING, *args)
    if value == "ingress":
        [rule] = resources["Ingress", "pixrelay"]["spec"]["rules"]
        matches = [(entry["pathType"], entry["path"]) for entry in rule["http"]["paths"]]
    else:
        rules = resources["HTTPRoute", "pixrelay"]["spec"]["rules"]
        assert all(1 <= len(rule["matches"]) <= 8 for rule in rules)
        matches = [(m["path"]["type"], m["path"]["value"]) for r in rules for m in r["matches"]]
    return {
        path
        for path in served_paths()
        for kind, start in matches
        if path == start or (kind != "Exact" and path.startswith(start.rstrip("/") + "/"))
    }


@pytest.mark.parametrize("value", ["ingress", "httpRoute"])
@pytest.mark.parametrize("is_absent", [False, True], ids=["default", "reused-values"])
def test_every_route_is_published_except_metrics_and_the_repository(value, is_absent):
    published = published_paths(value, *([f"--set={value}.paths=null"] if is_absent else []))
    assert served_paths() - published == {
        "/metrics",
        "/v2/repository/index",
        "/v2/repository/models/x/load",
        "/v2/repository/models/x/unload",
    }


@pytest.mark.parametrize("value", ["ingress", "httpRoute"])
def test_a_users_paths_replace_the_default(value):
    assert published_paths(value, f"--set={value}.paths={{/}}") == served_paths()
    two = published_paths(value, f"--set={value}.paths={{/metrics,/v2/health}}")
    assert two == {"/metrics", "/v2/health/live", "/v2/health/ready"}


def test_the_ingress_takes_photos_unless_told_otherwise():
    key = "nginx.ingress.kubernetes.io/proxy-body-size"
    for annotations, limit in (({}, "64m"), ({key: "5m"}, "5m")):
        given = f"--set-json=ingress.annotations={json.dumps(annotations)}"
        ingress = render("--set=ingress.enabled=true", given)["Ingress", "pixrelay"]
        assert ingress["metadata"]["annotations"] == {key: limit}


def test_the_grace_period_covers_the_drain():
    resources = render("--set=drainDelay=20,requestTimeout=300")
    assert pod(resources, "predictor")["spec"]["terminationGracePeriodSeconds"] > 320


def test_a_policy_without_callers_does_not_open_to_everyone():
    resources = render("--set=networkPolicy.enabled=true", "--set-json=networkPolicy.callers=[]")
    for service, peer in (("transformer", "test"), ("predictor", "transformer")):
        [rule] = resources["NetworkPolicy", f"pixrelay-{service}"]["spec"]["ingress"]
        [source] = rule["from"]
        assert source["podSelector"]["matchLabels"]["app.kubernetes.io/component"] == peer


def test_the_longest_release_name_gives_valid_and_distinct_names():
    resources = render(EVERYTHING, release="r" * 53)
    assert len(resources) == len(render(EVERYTHING))
    assert max(len(name) for kind, name in resources if kind != "ConfigMap") <= 63


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("transformer.predictorProtocol=grpc", "predictorProtocol"),
        ("predictor.replica=2", "replica"),
        ("predictor.recipe=224", "recipe"),
        ("httpRoute.enabled=true", "httpRoute.parentRefs"),
        ("ingress.paths={metrics}", "paths"),
        ("predictor.image.digest=latest", "digest"),
        ("predictor.enabled=false", "set transformer.predictorHost"),
        ("transformer.predictorHost=elsewhere", "set predictor.enabled=false"),
        ("predictor.enabled=false,transformer.enabled=false", "nothing to install"),
    ],
)
def test_a_mistake_is_named(setting, message):
    done = template(f"--set={setting}")
    assert done.returncode != 0
    assert message in done.stderr


def test_the_dashboard_uses_metrics_that_exist():
    text = render(EVERYTHING)["ConfigMap", "pixrelay-dashboard"]["data"]["pixrelay.json"]
    queries = [target["expr"] for p in json.loads(text)["panels"] for target in p["targets"]]
    used = set(re.findall(r"(pixrelay_\w+?)(?:_total|_bucket|_sum|_count)?\{", " ".join(queries)))
    folders = ("src", "transformer/src", "predictor/src")
    source = "".join(p.read_text() for folder in folders for p in (ROOT / folder).rglob("*.py"))
    assert used
    assert used <= set(re.findall(r'"(pixrelay_\w+?)(?:_total)?"', source))


def test_the_readme_names_every_value():
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    names = values.keys() | values["transformer"].keys() | values["predictor"].keys()
    assert names <= set(re.findall(r"[`.](\w+)(?=[`.])", (CHART / "README.md").read_text()))


def test_the_versions_agree():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version
    for example in ("inferenceservice.yaml", "bulk-job.yaml"):
        text = (ROOT / "k8s" / example).read_text()
        assert set(re.findall(r"image: \S+:(\S+)", text)) == {version}


def test_a_repository_and_its_secret_reach_only_the_predictor():
    values = "modelRepository=s3://models/prod", "modelControl=poll", "storageSecretName=keys"
    resources = render(*(f"--set=predictor.{value}" for value in values))
    assert {
        "PIXRELAY_MODEL_REPOSITORY": "s3://models/prod",
        "PIXRELAY_MODEL_CONTROL": "poll",
    }.items() <= {e["name"]: e["value"] for e in variables(resources, "predictor")}.items()
    spec = pod(resources, "predictor")["spec"]
    assert spec["containers"][0]["envFrom"] == [{"secretRef": {"name": "keys"}}]
    assert {"name": "pixrelay-storage", "secret": {"secretName": "keys"}} in spec["volumes"]
    assert pod(resources, "transformer") == pod(render(), "transformer")


def test_the_values_for_many_models_are_the_predictors_settings():
    values = {"modelRepository": "s3://models", "modelControl": "lazy", "loadModels": ["a", "b"]}
    values |= {"maxLoadedModels": 20, "exitOnError": False}
    resources = render(*(f"--set-json=predictor.{k}={json.dumps(v)}" for k, v in values.items()))
    environment = {e["name"]: e["value"] for e in variables(resources, "predictor")}
    assert environment.items() >= {
        ("PIXRELAY_MODEL_CONTROL", "lazy"),
        ("PIXRELAY_LOAD_MODEL", "a b"),
        ("PIXRELAY_MAX_LOADED_MODELS", "20"),
        ("PIXRELAY_EXIT_ON_ERROR", "false"),
    }
    ours = {name.removeprefix("PIXRELAY_").lower() for name in environment if "PIXRELAY_" in name}
    assert ours <= {field.name for field in fields(PredictorSettings)}


@pytest.mark.parametrize(
    ("setting", "limit"),
    [
        ("cacheLimit=50Gi", 50 << 30),
        ("cacheVolume.emptyDir.sizeLimit=1000Mi", 900 << 20),
        ("cacheVolume.persistentVolumeClaim.claimName=c", None),
    ],
)
def test_the_cache_stays_within_its_volume(setting, limit):
    resources = render(f"--set=predictor.{setting}")
    text = {e["name"]: e["value"] for e in variables(resources, "predictor")}.get(
        "PIXRELAY_CACHE_LIMIT"
    )
    assert (text and size(text)) == limit


EXPLICIT = "modelRepository=s3://models,modelControl=explicit"
CLAIM = "modelVolume.persistentVolumeClaim.claimName=c"


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ("modelControl=poll", "needs predictor.modelRepository"),
        ("modelRepository=/mnt/models,model=a/b", "takes the place of"),
        ("modelRepository=/mnt/models", "no volume is mounted"),
        (f"modelRepository=file:///models,{CLAIM}", "no volume is mounted"),
        (f"modelRepository=/mnt/models,{CLAIM}", None),
        (f"modelRepository=file:///mnt/models/prod,{CLAIM}", None),
        ("modelRepository=/models,volumeMounts[0].mountPath=/models", None),
        (f"{EXPLICIT},replicas=3", "only one of several pods"),
        (f"{EXPLICIT},autoscaling.enabled=true", "only one of several pods"),
        (f"{EXPLICIT},replicas=3,loadModels={{a}}", None),
        (f"{EXPLICIT},replicas=3,args={{--load-model=a}}", None),
        (EXPLICIT, None),
        (f"{EXPLICIT},maxLoadedModels=3", "needs predictor.modelControl=lazy"),
        ("loadModels={a}", "explicit or lazy"),
    ],
)
def test_a_repository_is_refused_only_if_it_could_not_work(values, cause):
    done = template(*(f"--set=predictor.{value}" for value in values.split(",")))
    assert cause in done.stderr if cause else done.returncode == 0, done.stderr


def settings_of(resources, service):
    return {e["name"]: e["value"] for e in variables(resources, service) if "RECORD" in e["name"]}


@pytest.mark.parametrize("service", ["transformer", "predictor"])
def test_only_the_service_that_callers_reach_records_and_has_the_credentials(service):
    alone = ["--set=transformer.enabled=false"] if service == "predictor" else []
    values = "place=s3://photos", "share=0", "below=0.5", "storageSecretName=keys"
    values += ("serviceAccountName=writer",)
    before, after = render(*alone), render(*alone, *(f"--set=record.{each}" for each in values))
    assert settings_of(after, service) == {
        "PIXRELAY_RECORD": "s3://photos",
        "PIXRELAY_RECORD_SHARE": "0",
        "PIXRELAY_RECORD_BELOW": "0.5",
    }
    spec = pod(after, service)["spec"]
    sources = pod(before, service)["spec"]["containers"][0].get("envFrom", [])
    assert spec["containers"][0]["envFrom"] == [*sources, {"secretRef": {"name": "keys"}}]
    assert {"name": "pixrelay-storage", "secret": {"secretName": "keys"}} in spec["volumes"]
    assert spec["serviceAccountName"] == "writer"
    assert [key for key in after if after[key] != before[key]] == [
        ("Deployment", f"pixrelay-{service}")
    ]


def test_a_recording_has_a_writable_volume_and_stays_within_it():
    resources = render("--set=record.volume.emptyDir.sizeLimit=1000Mi")
    settings, spec = settings_of(resources, "transformer"), pod(resources, "transformer")["spec"]
    assert size(settings.pop("PIXRELAY_RECORD_LIMIT")) == 900 << 20
    assert settings == {"PIXRELAY_RECORD": "/mnt/recording"}
    mount = {"name": "pixrelay-recording", "mountPath": "/mnt/recording"}
    assert mount in spec["containers"][0]["volumeMounts"]
    assert {"name": mount["name"], "emptyDir": {"sizeLimit": "1000Mi"}} in spec["volumes"]
    assert spec["securityContext"]["fsGroup"] == 10001
    assert pod(resources, "predictor") == pod(render(), "predictor")


@pytest.mark.parametrize("values", ["record=null", "record.share=1,record.storageSecretName=keys"])
def test_without_a_place_nothing_is_recorded(values):
    assert render(f"--set={values}") == render()


ALONE = "transformer.enabled=false,record.place=s3://photos"


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ("record.place=/photos", "no volume is mounted"),
        ("record.place=/mnt/recording/a,record.volume.emptyDir.medium=Memory", None),
        ("record.place=s3://photos,record.share=1.5", "share"),
        ("record.place=s3://photos,record.share=5", "share"),
        (f"{ALONE},record.storageSecretName=a,predictor.storageSecretName=b", "the same Secret"),
        (f"{ALONE},record.storageSecretName=a,predictor.storageSecretName=a", None),
        (f"{ALONE},record.serviceAccountName=a,{ROLE}", "a pod has one account"),
    ],
)
def test_a_recording_is_refused_only_if_it_could_not_work(values, cause):
    done = template(f"--set={values}")
    assert cause in done.stderr if cause else done.returncode == 0, done.stderr


def test_the_dashboard_never_adds_up_two_services_top_scores():
    panels = json.loads((CHART / "files/dashboard.json").read_text())["panels"]
    queries = [t["expr"] for p in panels for t in p["targets"] if "top_score" in t["expr"]]
    assert queries and all("sum by (job, model, version, le)" in each for each in queries)
