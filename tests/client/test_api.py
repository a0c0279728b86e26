import asyncio
import io
import socket
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import pixrelay
from bench.venvs import ensure, python_of
from pixrelay import AsyncClient, Client
from tests.support.requests import png, v1_raw, v2_grpc
from tests.support.services import HOPS, ROOT, running, transformer_for, wait_until

COLOURS = ["red", "blue", "yellow", "cyan", "magenta", "black", "white"]


def client_for(service, protocol, *args, kind=Client, **options):
    url = f"http://{service.grpc_host}" if protocol == "grpc-v2" else service.url
    return kind(url, *args, protocol=protocol, **options)


def python(code, *args):
    done = subprocess.run(
        [sys.executable, "-c", code, *args], cwd=ROOT, capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.fixture(params=HOPS)
def protocol(request):
    return request.param


@pytest.fixture(scope="module")
def tiny(tiny_fronts):
    with Client(tiny_fronts["grpc-v2"].url) as client:
        yield client


@pytest.fixture(scope="module")
def hooked():
    """A transformer with a key, before a predictor that is all hook."""
    with (
        running("predictor", "--preprocess", "tests/client/hook.py") as predictor,
        transformer_for(predictor, "v1", "--api-key", "sesame") as transformer,
    ):
        yield transformer


def test_predict_gives_v1s_answer_by_every_protocol(front, protocol, coffee):
    (expected,) = v1_raw(front, "tiny", coffee, "?top_k=3")
    with client_for(front, protocol) as client:
        assert client.predict(coffee, top_k=3) == [pytest.approx(entry) for entry in expected]
        answers = client.predict([png(colour) for colour in COLOURS])
    assert [(answer[0]["label"], len(answer)) for answer in answers] == [(c, 5) for c in COLOURS]


def test_infer_gives_the_models_tensors(tiny_fronts, protocol):
    front = tiny_fronts["grpc-v2"]
    # Transposed, so that the memory's order is not the tensor's.
    batch = np.random.default_rng(0).random((2, 224, 224, 3), np.float32) * [1, 2, 3]
    batch = batch.astype(np.float32).transpose(0, 3, 1, 2)
    with client_for(front, protocol) as client:
        logits = client.infer({"input-0": batch})["output-0"]
        whole_numbers = client.infer({"x": np.ones((1, 3, 224, 224), int).tolist()})["output-0"]
        from_file = client.infer({"image": [png("blue")]})["output-0"]
    np.testing.assert_allclose(logits, v2_grpc(front, "tiny", batch.copy()), atol=1e-4)
    assert (logits.dtype, logits.flags.writeable) == (np.float32, True)
    assert (whole_numbers.argmax(), from_file.argmax()) == (7, 2)


def test_every_kind_of_image_gets_its_files_answer(tiny, coffee):
    path = ROOT / "examples/coffee.jpg"
    picture = Image.open(path)
    kinds = [path, str(path), bytearray(coffee), picture, np.asarray(picture)]
    expected = [pytest.approx(entry, abs=2e-3) for entry in tiny.predict(coffee)]
    assert [tiny.predict(image) for image in kinds] == [expected] * len(kinds)
    assert tiny.predict(image for image in kinds) == [expected] * len(kinds)
    assert tiny.predict(np.stack([kinds[-1]] * 2)) == [expected] * 2
    assert tiny.predict([]) == []


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA", "CMYK", "YCbCr", "HSV", "I", "F"])
def test_a_pil_image_keeps_its_colour_in_any_mode(tiny, mode):
    grey = mode in ("1", "L", "LA", "I", "F")
    for colour in ("black", "white") if grey else ("red", "blue"):
        image = Image.new("RGB", (40, 30), colour).convert(mode)
        assert tiny.predict(image)[0]["label"] == colour


def test_a_pil_image_keeps_its_orientation(tiny_fronts):
    from pixrelay.client.arguments import image_files

    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.linear_gradient("L").save(file, "JPEG", exif=exif)
    crops = [
        tiny_fronts["predictor"].http.post("/v1/models/tiny:predict?crops=true", content=data)
        for data in image_files([file.getvalue(), Image.open(file)])
    ]
    assert crops[0].json()["crops"] == crops[1].json()["crops"]


@pytest.mark.parametrize(
    ("image", "words"),
    [
        ("missing.jpg", "can't read 'missing.jpg': No such file"),
        (b"<!DOCTYPE html>", "not an image"),
        (np.zeros((8, 8, 3)), r"expected uint8 .* got float64 \[8, 8, 3\]; infer"),
        (np.zeros((3, 8, 8), np.uint8), r"expected uint8 .* got uint8 \[3, 8, 8\]"),
        (np.zeros((0, 8, 3), np.uint8), "the PIL image can't be encoded"),
        (7, "expected a path, .* got int"),
    ],
)
def test_a_bad_image_is_named(tiny, image, words):
    with pytest.raises(pixrelay.BadInputError, match=rf"instances\[1\]: {words}"):
        tiny.predict([png("red"), image])


@pytest.mark.parametrize(
    "inputs", [np.ones(3), {}, {"x": [[1], [1, 2]]}, {"x": None}, {"x": np.ones(3, complex)}]
)
def test_bad_tensors_are_bad_input(tiny, inputs):
    with pytest.raises(pixrelay.BadInputError):
        tiny.infer(inputs)


@pytest.mark.parametrize(
    "options",
    [
        {"url": "grpc://host"},
        {"url": "http://host:port"},
        {"url": ""},
        {"protocol": "grpc"},
        {"timeout": 0},
        {"api_key": "a\nb"},
    ],
)
def test_a_bad_setting_is_refused_at_once(options):
    with pytest.raises(pixrelay.BadInputError, match=r"url|protocol|timeout|API key"):
        Client(**{"url": "http://127.0.0.1"} | options)


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ({"treshold": 0.9}, "no option named 'treshold'; there are .*threshold"),
        ({"top_k": "3"}, "top_k: expected a whole number"),
        ({"top_k": 0}, "top_k: expected a whole number from 1"),
        ({"threshold": 2}, "threshold: expected a number from 0 to 1"),
        ({"normalize": 1}, "normalize: expected True or False"),
    ],
)
def test_a_bad_option_is_named(tiny, option, words):
    with pytest.raises(pixrelay.BadInputError, match=words):
        tiny.predict(png("red"), **option)


def test_an_open_file_is_one_image(tiny, coffee):
    with (ROOT / "examples/coffee.jpg").open("rb") as file:
        assert tiny.predict(file) == tiny.predict(coffee)
        assert tiny.predict([file, io.BytesIO(coffee)]) == tiny.predict([coffee] * 2)
    with pytest.raises(pixrelay.BadInputError, match="binary mode"):
        tiny.predict(io.StringIO("text"))


def test_top_k_may_be_none_or_huge(tiny):
    assert [len(tiny.predict(png("red"), top_k=k)) for k in (None, sys.maxsize)] == [5, 8]


def test_a_hooks_answers_come_back_unchanged(hooked, protocol):
    answers = {'"text"': "text", '"7"': "7", "[1, 2]": [1, 2], "null": None, '{"a": 1}': {"a": 1}}
    with client_for(hooked, protocol, api_key="sesame") as client:
        assert client.predict([f"say {text}".encode() for text in answers]) == [*answers.values()]


def test_failures_are_our_classes(hooked, protocol):
    with client_for(hooked, protocol) as client, pytest.raises(pixrelay.UnauthenticatedError):
        client.predict(b"say 1")
    with (
        client_for(hooked, protocol, "other", api_key="sesame") as client,
        pytest.raises(pixrelay.NotFoundError, match="other"),
    ):
        client.predict(b"say 1")
    with client_for(hooked, protocol, api_key="sesame") as client:
        for name in ("LimitError", "ModelError", "OverloadedError"):
            with pytest.raises(getattr(pixrelay, name), match="as asked"):
                client.predict(f"raise {name}".encode())
    # The transformer believes that 429 for a moment, and would pass it to the next test.
    probe = {"content": b"say 1", "headers": {"x-api-key": "sesame"}}
    wait_until(lambda: hooked.http.post("/serve/hook", **probe).status_code != 429, "room")


def test_a_server_that_is_silent_or_absent(protocol):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{port.getsockname()[1]}"
        with pytest.raises(pixrelay.UnavailableError, match=f"nothing answers at {url}"):
            Client(url, protocol=protocol).predict(b"x")
        port.listen()
        with pytest.raises(pixrelay.DeadlineError, match=r"0\.2 s"):
            Client(url, protocol=protocol, timeout=0.2).predict(b"x")


def test_a_client_follows_a_replaced_model(tiny_folder):
    with running("predictor", "--model", tiny_folder) as first:
        clients = [client_for(first, protocol) for protocol in HOPS]
        assert {client.predict(png("red"))[0]["label"] for client in clients} == {"red"}
    with running("predictor", "--model", tiny_folder, "--task", "raw", ports=first.ports):
        for client in clients:
            row = client.predict(png("blue"))
            assert (len(row), np.argmax(row)) == (8, 2)


def test_threads_share_a_client(tiny_fronts, protocol):
    with client_for(tiny_fronts["v2"], protocol) as client, ThreadPoolExecutor(7) as pool:
        answers = pool.map(client.predict, map(png, COLOURS))
        assert [answer[0]["label"] for answer in answers] == COLOURS


def test_both_clients_work_inside_an_event_loop(tiny_fronts, protocol):
    front = tiny_fronts["v2"]
    client = client_for(front, protocol, kind=AsyncClient)

    async def main():
        async with client:
            answers = await asyncio.gather(*map(client.predict, map(png, COLOURS)))
            with client_for(front, protocol) as blocking:
                assert blocking.metadata() == await client.metadata()
        return [answer[0]["label"] for answer in answers]

    assert asyncio.run(main()) == asyncio.run(main()) == COLOURS


def test_a_script_needs_no_torch_and_no_close(tiny_fronts):
    front = tiny_fronts["predictor"]
    code = """if True:
        import multiprocessing, sys, pixrelay
        rest = pixrelay.Client(sys.argv[1])
        def size(_):
            return len(rest.predict("examples/coffee.jpg"))
        size(0)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.map(size, [0]), size(0))
        grpc = pixrelay.Client(sys.argv[2], protocol="grpc-v2")
        import tritonclient.grpc as triton
        print(triton.InferenceServerClient(sys.argv[2]).is_model_ready(grpc.metadata()["name"]))
        print("torch" in sys.modules)
    """
    assert python(code, front.url, front.grpc_host) == "[5] 5\nTrue\nFalse\n"


def test_the_public_names_are_few_and_documented():
    page = (ROOT / "docs/client.md").read_text()
    assert [name for name in pixrelay.__all__ if f"`{name}" not in page] == []
    assert set(pixrelay.__all__) <= set(dir(pixrelay))
    for kind in (Client, AsyncClient):
        public = {name for name in dir(kind) if not name.startswith("_")}
        assert public == {"predict", "embed_text", "infer", "metadata", "close"}


def test_it_shares_a_process_with_kserve(tiny_fronts):
    """KServe's environment comes first on the path, so its protobuf and gRPC are the ones used."""
    code = """if True:
        import asyncio, site, sys, kserve
        site.addsitedir(sys.argv[1])
        import pixrelay
        async def main(url):
            theirs = kserve.InferenceGRPCClient(url)
            async with pixrelay.AsyncClient(url, protocol="grpc-v2") as ours:
                print(await theirs.is_model_ready((await ours.metadata())["name"]))
            print(len(pixrelay.Client(url, protocol="grpc-v2").predict("examples/coffee.jpg")))
        asyncio.run(main(sys.argv[2]))
    """
    ensure("kserve")
    command = [python_of("kserve"), "-c", code, sysconfig.get_path("purelib")]
    output = subprocess.check_output([*command, tiny_fronts["v2"].grpc_host], cwd=ROOT, timeout=120)
    assert output.split()[-2:] == [b"True", b"5"]
