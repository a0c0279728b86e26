"""The API key and TLS, on both listeners and across the hop."""

import subprocess
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.support.calls import PROTOCOLS, channel_to, send, trusting
from tests.support.services import HOPS, run, running, transformer_for, wait_until
from tests.support.theatre import pictures

pytestmark = pytest.mark.warm_starts
KEY = "open-sesame"
BEARER = {"authorization": f"Bearer {KEY}"}


def certificate(folder, names):
    """Self-signed, so it is its own authority."""
    cert, key = folder / "cert.pem", folder / "key.pem"
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    files = ["-addext", f"subjectAltName={names}", "-out", cert, "-keyout", key]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    return SimpleNamespace(ca=cert, key=key, flags=("--tls-cert", cert, "--tls-key", key))


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    return certificate(tmp_path_factory.mktemp("tls"), "IP:127.0.0.1")


@contextmanager
def by_https(started, tls):
    with started as service:
        service.http = httpx.Client(
            base_url=f"https://{service.host}", verify=trusting(tls.ca), trust_env=False, timeout=60
        )
        yield service


@pytest.fixture(scope="module")
def guarded(colours, tls):
    flags, key = (*tls.flags, "--log-level", "debug"), {"PIXRELAY_API_KEY": KEY}
    with ExitStack() as stack:
        predictor = running("predictor", "--model", colours, *flags, env=key, wait_for=None)
        fronts = {"predictor": stack.enter_context(by_https(predictor, tls))}
        for hop in HOPS:
            # One transformer has no key of its own, and relies on its predictor's.
            env = {"PIXRELAY_PREDICTOR_CA": tls.ca} | ({} if hop == "v2" else key)
            transformer = transformer_for(fronts["predictor"], hop, *flags, env=env, wait_for=None)
            fronts[hop] = stack.enter_context(by_https(transformer, tls))
        for front in fronts.values():
            front.wait_for("/v2/health/ready")
        yield fronts


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("name", ["predictor", *HOPS])
def test_only_the_key_gets_an_answer(guarded, tls, name, protocol):
    def call(headers):
        images = pictures([[1, 2, 3]])
        return send(guarded[name], protocol, "colours", images, headers=headers, ca=tls.ca)

    for right in (BEARER, {"authorization": f"bearer {KEY}"}, {"x-api-key": KEY}):
        assert call(right).status == 200
    for wrong in ({}, {"x-api-key": KEY[:-1]}, {"x-api-key": f"{KEY}!"}, {"authorization": KEY}):
        reply = call(wrong)
        assert (reply.status, "API key" in reply.error) == (401, True)
        assert protocol == "grpc" or reply.headers["www-authenticate"] == "Bearer"
    assert KEY not in guarded[name].log


@pytest.mark.parametrize("name", ["predictor", "grpc-v2"])
def test_probes_are_open_and_everything_about_the_model_is_shut(guarded, tls, name):
    front = guarded[name]
    for path in ("/", "/ping", "/metrics", "/v2/health/live", "/v2/models/colours/ready"):
        assert front.status(path) == 200
    for path in ("/v2", "/v1/models", "/v2/models/colours", "/v2/models/colours/config"):
        assert front.status(path) == 401
        assert front.http.get(path, headers=BEARER).status_code == 200
    for path in ("/serve/colours", "/predictions/colours", "/v2/repository/index"):
        assert front.http.post(path).status_code == 401
    with channel_to(front, tls.ca) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        assert stub.ServerReady(service_pb2.ServerReadyRequest()).ready
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health.SERVING
        with pytest.raises(grpc.RpcError) as error:
            stub.ModelMetadata(service_pb2.ModelMetadataRequest(name="colours"))
        assert error.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_a_tls_port_speaks_nothing_else(guarded):
    with pytest.raises(httpx.TransportError):
        send(guarded["predictor"], "v1", "colours", [], headers=BEARER)
    assert send(guarded["predictor"], "grpc", "colours", [], headers=BEARER).status == 503


@pytest.mark.parametrize("hop", ["grpc-v2", "v2"])
@pytest.mark.parametrize("fault", ["authority", "name"])
def test_the_hop_checks_the_certificate(guarded, tls, hop, fault):
    predictor, flags = guarded["predictor"], ["--predictor-tls"]
    if fault == "name":
        hosts = {"host": predictor.http_port, "grpc_host": predictor.grpc_port}
        predictor = SimpleNamespace(**{kind: f"localhost:{port}" for kind, port in hosts.items()})
        flags = ["--predictor-ca", tls.ca]
    with transformer_for(predictor, hop, *flags, wait_for="/v2/health/live") as front:

        def has_said_why():
            assert send(front, "v1", "colours", [b"x"], headers=BEARER).status == 503
            return any(word in front.log.lower() for word in ("certificate", "verification"))

        wait_until(has_said_why, "the cause in the log", timeout=25)


def test_a_key_of_another_certificate_is_one_line(colours, tls, tmp_path):
    other = certificate(tmp_path, "DNS:other")
    ports = ("--http-port", 0, "--grpc-port", 0)
    done = run(
        "predictor", "--model", colours, *ports, "--tls-cert", tls.ca, "--tls-key", other.key
    )
    (line,) = done.stderr.splitlines()
    assert (done.returncode, "--tls-key" in line) == (1, True)
