import base64
import contextlib
import http.client
import io
import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import PRINTED, small_model, toy_data
from PIL import Image

import acclimate

pytest.importorskip("uvicorn")
TOKEN = {"Authorization": "Bearer open-sesame"}


def png(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextlib.contextmanager
def running(model, folder, *flags):
    command = [sys.executable, "-m", "acclimate", "serve", model, "--adapters", folder, "--port", "0", "--json", *flags]
    with (
        (folder.parent / "log").open("w") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as process,
    ):
        address = json.loads(process.stdout.readline())["url"].removeprefix("http://")

        def ask(path, body=None, headers=TOKEN):
            with contextlib.closing(http.client.HTTPConnection(address, timeout=60)) as connection:
                connection.request("GET" if body is None else "POST", path, body, headers)
                response = connection.getresponse()
                text = response.read().decode()
                return response.status, text if path == "/metrics" and response.status == 200 else json.loads(text)

        def begin(path, length):
            connection = http.client.HTTPConnection(address, timeout=60)
            connection.request("POST", path, None, TOKEN | {"Content-Length": length})
            return connection

        try:
            yield SimpleNamespace(address=address, ask=ask, begin=begin, process=process)
        finally:
            process.kill()


def test_a_day_in_the_life_of_a_server(model, handwriting, tmp_path):
    """One process for all of it, as each takes seconds to start."""
    client = pytest.importorskip("tritonclient.http")
    pen, folder = (255 * handwriting.train[0][:300]).astype(np.uint8), tmp_path / "adapters"
    for name, images in {"pen": pen, "chalk": 255 - pen}.items():
        acclimate.adapt(model, images, name, method="adabn")
        model.save_adapter(name, tmp_path / f"{name}.safetensors")
    files = {name: (tmp_path / f"{name}.safetensors").read_bytes() for name in ("pen", "chalk")}
    digests = {name: acclimate.inspect(tmp_path / f"{name}.safetensors")["digest"] for name in files}
    folder.mkdir()
    (folder / "pen.safetensors").write_bytes(files["pen"])
    (tmp_path / "image.png").write_bytes(image := png(pen[0]))
    wanted = {name: acclimate.predict(model, tmp_path / "image.png", name, precision="fp32") for name in files}

    flags = "--token", "open-sesame", "--precision", "fp32", "--queue", "12"
    with running(PRINTED, folder, *flags) as server:
        ask = server.ask

        def check(name, answer):
            assert (answer["adapter"], answer["label"]) == (digests[name], wanted[name].labels[0])
            assert answer["confidence"] == pytest.approx(wanted[name].confidences[0], abs=1e-4)

        check("pen", ask("/predict?domain=pen", image)[1])
        assert ask("/predict?domain=auto", image)[1]["domain"] == "pen"
        assert ask("/v2/health/ready", headers={})[0] == 200
        assert [ask(path, body, {})[0] for path, body in (("/predict?domain=pen", image), ("/metrics", None))] == [
            401
        ] * 2
        assert ask("/predict?domain=../pen", image)[0] == 404
        assert ask("/predict?domain=pen", b"no image")[0] == ask("/predict", image)[0] == 400
        Image.new("1", (8000, 8000)).save(huge := io.BytesIO(), "png")
        assert ask("/predict?domain=pen", huge.getvalue())[0] == 413
        assert server.begin("/predict?domain=pen", 2**30).getresponse().status == 413

        triton = client.InferenceServerClient(server.address)
        assert triton.is_model_ready("pen", headers={**TOKEN})
        assert not triton.is_model_ready("ink", headers={**TOKEN})
        (described,) = triton.get_model_metadata("pen", headers={**TOKEN})["inputs"]
        batch = np.random.default_rng(0).random((2, *described["shape"][1:]), np.float32)
        for binary in (True, False):
            given = client.InferInput(described["name"], batch.shape, "FP32").set_data_from_numpy(batch, binary)
            outputs = None if binary else [client.InferRequestedOutput("predictions", binary_data=False)]
            found = triton.infer("pen", [given], outputs=outputs, headers={**TOKEN}).as_numpy("predictions")
            assert found == pytest.approx(model.predict(batch, "pen").numpy(), abs=1e-4)
        given = client.InferInput("image", [1], "BYTES").set_data_from_numpy(np.array([image], object))
        assert triton.infer("pen", [given], headers={**TOKEN}).as_numpy("label").tolist() == [
            wanted["pen"].labels[0].encode()
        ]
        for fault in ({"shape": [1, 3], "data": [1]}, {"datatype": "INT8"}, {"data": [[["x"]]]}, {"shape": [-1]}):
            body = {"inputs": [{"name": "image", "shape": [1, 1, 1, 1], "datatype": "FP32", "data": [0]} | fault]}
            assert ask("/v2/models/pen/infer", json.dumps(body))[0] == 400

        # Files change under load. Each answer is wholly one adapter's, and none fails.
        done = []

        def hammer():
            while not done:
                status, answer = ask("/predict?domain=pen", image)
                assert status == 200
                check("pen" if answer["adapter"] == digests["pen"] else "chalk", answer)

        foreign = small_model()
        acclimate.adapt(foreign, toy_data(), "pen", steps=2)
        with ThreadPoolExecutor(4) as pool:
            clients = [pool.submit(hammer) for _ in range(4)]
            try:
                (folder / "pen.safetensors").write_bytes(files["chalk"][:-100])
                foreign.save_adapter("pen", folder / "foreign.safetensors")
                until(lambda: all(word in (tmp_path / "log").read_text() for word in ("keeps serving", "another base")))
                check("pen", ask("/predict?domain=pen", image)[1])
                (folder / "pen.safetensors").write_bytes(files["chalk"])
                (folder / "ink.safetensors").write_bytes(files["pen"])
                until(lambda: ask("/predict?domain=pen", image)[1]["adapter"] == digests["chalk"])
                until(lambda: ask("/predict?domain=ink", image)[0] == 200)
            finally:
                done.append(True)
            for hammering in clients:
                hammering.result()

        for name in ("pen", "ink"):
            given = client.InferInput("image", [200, 8, 8], "UINT8").set_data_from_numpy(pen[100:])
            triton.infer(name, [given], headers={**TOKEN})
        values = dict(line.rsplit(" ", 1) for line in ask("/metrics")[1].splitlines() if not line.startswith("#"))
        drift = {
            name: float(values[f'acclimate_drift_score{{cause="appearance",domain="{name}"}}'])
            for name in ("ink", "pen")
        }
        assert drift["ink"] < 1 < drift["pen"]  # which now holds the adapter for chalk
        answered = sum(float(count) for key, count in values.items() if key.startswith("acclimate_predictions_total"))
        assert float(values["acclimate_batches_total"]) < answered - 300
        (folder / "ink.safetensors").unlink()
        until(lambda: ask("/predict?domain=ink", image)[0] == 404)

        waiting = [server.begin("/predict?domain=pen", len(image)) for _ in range(12)]
        until(lambda: ask("/predict?domain=pen", image)[0] == 503)
        server.process.send_signal(signal.SIGTERM)
        time.sleep(0.3)
        for connection in waiting:
            connection.send(image)
        assert [connection.getresponse().status for connection in waiting] == [200] * 12
        assert server.process.wait(30) == 0


def test_a_segmenter_answers_with_a_mask(tmp_path):
    image = np.zeros((20, 50, 3), np.uint8)
    model = acclimate.train((image[None].repeat(2, 0), np.eye(20, 50, dtype=int)[None].repeat(2, 0)), "unet", steps=1)
    model.save(tmp_path / "base")
    (tmp_path / "adapters").mkdir()
    with running(tmp_path / "base", tmp_path / "adapters") as server:
        answer = server.ask("/predict", png(image[:, :33]))[1]
    assert base64.b64decode(answer["mask"]) == acclimate.predict(model, image[None, :, :33]).masks[0]


def test_an_open_address_needs_a_token(model):
    with pytest.raises(acclimate.InputError, match="needs a token"):
        acclimate.serve(model, host="0.0.0.0")
