"""A throwaway namespace, and the chart's releases in it."""

import base64
import json
import re
import subprocess
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from kubernetes import client, config
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parent.parent
CHART = ROOT / "charts/pixrelay"
PHOTO = ROOT / "examples/coffee.jpg"
LABEL, INDEX = "espresso", 967
MODEL = "resnet18"
TIMEOUT = 300


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT + 30, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


def wait_for(what, condition, seconds=TIMEOUT):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, f"waited {seconds} s for {what}"
        time.sleep(0.25)
    return result


class Namespace:
    def __init__(self, context, settings):
        self.context, self.settings = context, settings
        api = config.new_client_from_config(context=context)
        self.core, self.apps = client.CoreV1Api(api), client.AppsV1Api(api)
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        metadata = client.V1ObjectMeta(generate_name="pixrelay-e2e-", labels=labels)
        self.name = self.core.create_namespace(client.V1Namespace(metadata=metadata)).metadata.name
        self.kubectl_command = ("kubectl", "--context", context, "--namespace", self.name)

    def kubectl(self, *args, **options):
        return run(*self.kubectl_command, *args, **options)

    def helm(self, *args, program="helm", **options):
        return run(program, "--kube-context", self.context, "-n", self.name, *args, **options)

    def put_secret(self, name, entries):
        data = {key: base64.b64encode(text.encode()).decode() for key, text in entries.items()}
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "data": data}
        self.kubectl("apply", "--filename=-", input=json.dumps(secret))

    def report(self):
        """Pods, warnings and logs, for a test that failed."""
        parts = [
            self.kubectl("get", "pods", "-o", "wide"),
            self.kubectl("get", "events", "--field-selector", "type=Warning"),
        ]
        for pod in self.core.list_namespaced_pod(self.name).items:
            logs = (*self.kubectl_command, "logs", "--tail=60", pod.metadata.name)
            done = subprocess.run(logs, capture_output=True, text=True, timeout=30)
            parts.append(f"--- {pod.metadata.name}\n{done.stdout}{done.stderr}")
        return "\n".join(parts)


class Release:
    def __init__(self, namespace, name, helm="helm"):
        self.namespace, self.name = namespace, name
        self.helm = partial(namespace.helm, program=helm)

    def install(self, *args, predictor_tag="e2e-optimized", values=None, wait=True):
        settings = ["transformer.image.tag=e2e", f"predictor.image.tag={predictor_tag}"]
        flags = [f"--set={setting}" for setting in settings + self.namespace.settings]
        self.helm(
            *("upgrade", "--install", self.name, CHART, f"--timeout={TIMEOUT}s"),
            *(["--wait"] if wait else []),
            *(*flags, *args, "--values=-"),
            input=json.dumps(values or {}),
        )
        return self

    def uninstall(self):
        self.helm("uninstall", self.name, "--ignore-not-found")

    def upgrade(self, *args):
        """As the docs do it, and without waiting. Returns the notes."""
        return self.helm("upgrade", self.name, CHART, "--reuse-values", *args)

    def deployment(self, service):
        apps, name = self.namespace.apps, self.resource(service)
        return apps.read_namespaced_deployment(name, self.namespace.name)

    def test(self):
        return self.helm("test", self.name, "--logs")

    def resource(self, service):
        return f"{self.name}-pixrelay-{service}"

    def pods(self, service):
        """By name, with those that are starting or stopping."""
        selector = f"app.kubernetes.io/instance={self.name},app.kubernetes.io/component={service}"
        pods = self.namespace.core.list_namespaced_pod(self.namespace.name, label_selector=selector)
        return {pod.metadata.name: pod for pod in pods.items}

    def settle(self, service):
        """Wait until the rollout is over and the old pods are gone."""
        name = self.resource(service)
        self.namespace.kubectl("rollout", "status", f"deploy/{name}", f"--timeout={TIMEOUT}s")
        wanted = self.deployment(service)
        wait_for("the old pods to go", lambda: len(self.pods(service)) == wanted.spec.replicas)

    def scale(self, service, replicas):
        self.namespace.apps.patch_namespaced_deployment_scale(
            self.resource(service), self.namespace.name, {"spec": {"replicas": replicas}}
        )

    def hop_in_use(self):
        [pod] = self.pods("transformer")
        return self.namespace.kubectl("exec", pod, "--", "printenv", "PREDICTOR_PROTOCOL").strip()

    def refresh_mounts(self):
        """A kubelet takes about a minute to see a changed Secret, unless its pod changes too."""
        pods = f"--selector=app.kubernetes.io/instance={self.name}"
        self.namespace.kubectl("annotate", "pods", pods, "--overwrite", f"at={time.time()}")

    def metric(self, pod, name, **labels):
        path = f"/api/v1/namespaces/{self.namespace.name}/pods/{pod}:8080/proxy/metrics"
        text = self.namespace.kubectl("get", "--raw", path)
        return sum(
            sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def served(self, pod, **labels):
        """How many requests a pod has counted."""
        return self.metric(pod, "pixrelay_requests_total", **labels)

    @contextmanager
    def forward(self, service, port=8080):
        """Yield a local HOST:PORT that leads to the Service."""
        command = ("port-forward", f"svc/{self.resource(service)}", f":{port}")
        with subprocess.Popen(
            self.namespace.kubectl_command + command, stdout=subprocess.PIPE, text=True
        ) as process:
            try:
                address = re.search(r"127\.0\.0\.1:\d+", process.stdout.readline())
                assert address, f"{command} failed"
                yield address[0]
            finally:
                process.terminate()

    def follow_notes(self, folder):
        """Run the commands that the chart's notes print, on a free port; return the answer."""
        notes = self.namespace.helm("get", "notes", self.name)
        commands = [line.strip() for line in notes.splitlines() if line.startswith("  ")]
        [forward] = [command for command in commands if "port-forward" in command]
        service = re.fullmatch(r".* svc/\S+-(\w+) 8080:8080", forward)[1]
        (folder / "photo.jpg").write_bytes(PHOTO.read_bytes())
        with self.forward(service) as address:
            script = "\n".join(command for command in commands if command != forward)
            script = script.replace("localhost:8080", address)
            script = script.replace("kubectl", f"kubectl --context {self.namespace.context}")
            return json.loads(run("bash", "-ec", script, cwd=folder).splitlines()[-1])


def predict(address, model=MODEL):
    url = f"http://{address}/v1/models/{model}:predict"
    return json.loads(run("curl", "-sS", "--fail-with-body", "--data-binary", f"@{PHOTO}", url))


def top(answer):
    [[best, *_]] = answer["predictions"]
    return best["label"], best["index"]
