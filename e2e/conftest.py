import re
import socket

import pytest
from kubernetes import config

pytest.register_assert_rewrite("e2e.cluster", "e2e.load")

from e2e.cluster import Namespace, Release  # noqa: E402
from e2e.load import start_caller  # noqa: E402
from tests.support.seaweed import Seaweed  # noqa: E402

LOCAL_CONTEXT = r"(kind|k3d|minikube)(-.*)?|docker-desktop|rancher-desktop|orbstack|colima"
NAMESPACE = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption("--allow-context", metavar="NAME", help="a context that doesn't look local")
    parser.addoption(
        "--helm-set", action="append", default=[], metavar="KEY=VALUE", help="for every release"
    )
    parser.addoption("--other-helm", metavar="PROGRAM", help="upgrades are also tried with it")
    parser.addoption("--no-skips", action="store_true", help="a test that would be skipped fails")


def pytest_generate_tests(metafunc):
    if "helm" in metafunc.fixturenames:
        programs = ["helm", *filter(None, [metafunc.config.option.other_helm])]
        metafunc.parametrize("helm", programs, ids=["own", "other"][: len(programs)])


@pytest.fixture(scope="session")
def namespace(pytestconfig):
    try:
        context = config.list_kube_config_contexts()[1]["name"]
    except config.ConfigException as error:
        pytest.exit(f"no current context ({error}); `make e2e` makes a cluster", returncode=2)
    if not re.fullmatch(LOCAL_CONTEXT, context) and context != pytestconfig.option.allow_context:
        pytest.exit(
            f"the context {context} doesn't look local; to use it, pass --allow-context={context}",
            returncode=2,
        )
    namespace = pytestconfig.stash[NAMESPACE] = Namespace(context, pytestconfig.option.helm_set)
    yield namespace
    del pytestconfig.stash[NAMESPACE]
    namespace.core.delete_namespace(namespace.name)


@pytest.fixture
def release(namespace, request):
    """A release that is not yet installed."""
    helm = request.getfixturevalue("helm") if "helm" in request.fixturenames else "helm"
    name = request.node.originalname.replace("_", "-")[5:30].strip("-")
    yield (release := Release(namespace, name, helm))
    release.uninstall()
    # On two CPUs, the next release has no room beside pods that are still draining.
    pods = f"--selector=app.kubernetes.io/instance={name}"
    namespace.kubectl("delete", "pods", pods, "--grace-period=1")


@pytest.fixture(scope="session")
def caller(namespace):
    start_caller(namespace)


@pytest.fixture
def seaweed(namespace, tmp_path):
    """On the address by which this machine reaches the node, and so the pods reach it.

    The Secret `storage` holds its variables.
    """
    [node, *_] = namespace.core.list_node().items
    address = next(each.address for each in node.status.addresses if each.type == "InternalIP")
    with socket.socket(type=socket.SOCK_DGRAM) as route:
        route.connect((address, 9))  # this sends nothing
        ours, _ = route.getsockname()
    with Seaweed(tmp_path, ours) as server:
        namespace.put_secret("storage", server.variables)
        yield server


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.option.no_skips:
        report.outcome, report.longrepr = "failed", f"--no-skips: {report.longrepr[2]}"
    if report.failed and NAMESPACE in item.config.stash:
        report.sections.append(("cluster", item.config.stash[NAMESPACE].report()))
    return report


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.getreports("passed"):
        for name, value in report.user_properties:
            terminalreporter.line(f"{report.head_line}: {name}: {value}")
