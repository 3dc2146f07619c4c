"""The server on good days and bad. All but one test run it on a thread, since a process takes seconds to start."""

import asyncio
import base64
import contextlib
import errno
import gc
import http.client
import io
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import PRINTED, small_model, small_net, toy_data
from helpers.detection import own_detector, scenes
from helpers.server import TOKEN, Client, png, tensor, until
from PIL import Image, PngImagePlugin
from torch import nn

import acclimate
from acclimate.engine.runtime import Network, Runtime
from acclimate.serving import connections, exchange, requests, server
from acclimate.serving.capacity import Allowance
from acclimate.serving.lanes import Lanes
from acclimate.serving.protocol import JSON_LENGTH
from acclimate.shift.drift import Sample, departure
from acclimate.summaries.signature import Signature
from acclimate.summaries.traits import traits


@pytest.fixture(scope="module")
def pens(handwriting, tmp_path_factory):
    """A model with two domains, whose files lie in `folder`."""
    model = acclimate.load(PRINTED)
    folder = tmp_path_factory.mktemp("pens")
    images = (255 * handwriting.train[0][:200]).astype(np.uint8)
    for name, own in {"pen": images, "chalk": 255 - images}.items():
        acclimate.adapt(model, own, name, method="adabn", precision="fp32")
        model.save_adapter(name, folder / f"{name}.safetensors")
    return model, folder, images


@pytest.fixture
def folder(pens, tmp_path):
    (tmp_path / "adapters").mkdir()
    shutil.copy(pens[1] / "pen.safetensors", tmp_path / "adapters")
    return tmp_path / "adapters"


def blank(width, height):
    return png(np.zeros((height, width), bool))


def test_a_day_in_the_life_of_a_server(pens, folder, serve, tmp_path, caplog):
    client = pytest.importorskip("tritonclient.http")
    model, saved, pen = pens
    files = {name: (saved / f"{name}.safetensors").read_bytes() for name in ("pen", "chalk")}
    digests = {name: acclimate.inspect(saved / f"{name}.safetensors")["digest"] for name in files}
    (tmp_path / "image.png").write_bytes(image := png(pen[0]))
    wanted = {name: acclimate.predict(model, tmp_path / "image.png", name, precision="fp32") for name in files}
    served = serve(acclimate.load(PRINTED), folder, token="open-sesame")
    ask = served.ask

    def check(name, answer):
        assert (answer["adapter"], answer["label"]) == (digests[name], wanted[name].labels[0])
        assert answer["confidence"] == pytest.approx(wanted[name].confidences[0], abs=1e-4)

    check("pen", ask("/predict?domain=pen", image)[1])
    assert ask("/predict?domain=auto", image)[1]["domain"] == "pen"
    assert ask("/v2/health/ready", headers={})[0] == 200
    assert ask("/predict?domain=pen", image, {})[0] == ask("/metrics", None, {})[0] == 401
    assert ask("/predict?domain=../pen", image)[0] == 404
    assert ask("/predict?domain=pen", b"no image")[0] == ask("/predict", image)[0] == 400
    assert ask("/predict?domain=pen", b"P4 8000 8000 ")[0] == 413
    assert served.begin("/predict?domain=pen", 2**30).getresponse().status == 413

    triton = client.InferenceServerClient(served.address)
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
    labels = triton.infer("pen", [given], headers={**TOKEN}).as_numpy("label")
    assert labels.tolist() == [wanted["pen"].labels[0].encode()]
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
    foreign.add("pen")
    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(hammer) for _ in range(4)]
        try:
            (folder / "pen.safetensors").write_bytes(files["chalk"][:-100])
            foreign.save_adapter("pen", folder / "foreign.safetensors")
            until(lambda: all(words in caplog.text for words in ("keeps serving", "another base")))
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
        ask(f"/v2/models/{name}/infer", tensor(pen[:, None], "UINT8"))
    assert served.drift("ink", "appearance") < 1 < served.drift("pen", "appearance")  # which is now chalk's adapter
    values = served.metrics()
    answered = sum(count for key, count in values.items() if key.startswith("predictions_total"))
    assert values["batches_total"] < answered - 200
    (folder / "ink.safetensors").unlink()
    until(lambda: ask("/predict?domain=ink", image)[0] == 404)
    assert not [key for key in served.metrics() if "ink" in key]


def test_sigterm_finishes_the_requests_that_fill_the_queue():
    line = f"-m acclimate serve {PRINTED} --port 0 --json --token open-sesame --queue 12"
    image = blank(8, 8)
    with subprocess.Popen([sys.executable, *line.split()], stdout=subprocess.PIPE) as process:
        try:
            with Client(json.loads(process.stdout.readline())["url"]) as served:
                assert served.ask("/predict", image, {})[0] == 401
                waiting = [served.begin("/predict", len(image)) for _ in range(12)]
                assert served.ask("/health")[0] == 200  # so that the next request cannot overtake one of those
                until(lambda: served.ask("/predict", image)[0] == 503)
                process.send_signal(signal.SIGTERM)
                time.sleep(0.3)
                for connection in waiting:
                    connection.send(image)
                assert [connection.getresponse().status for connection in waiting] == [200] * 12
                assert process.wait(30) == 0
        finally:
            process.kill()


def test_the_protocol_describes_the_server_and_each_version_behind_the_token(pens, folder, serve):
    served = serve(acclimate.load(PRINTED), folder, token="open-sesame")
    digest = pens[0].digest("pen")
    pen = f"/v2/models/pen/versions/{digest}"
    image = tensor(pens[2][:1, None], "UINT8")
    assert served.ask("/v2")[1]["extensions"] == ["binary_tensor_data"]
    assert served.ask("/v2/repository/index", b"")[1][1] == {"name": "pen", "version": digest, "state": "READY"}
    assert served.ask(pen)[1]["versions"] == [digest]
    assert served.ask(f"{pen}/infer", image)[1]["model_version"] == digest
    assert served.ask("/v2/models/pen/versions/0/ready")[0] == 404
    assert served.ask("/predict")[0] == served.ask("/v2", b"")[0] == 405
    private = {"/v2": None, "/v2/repository/index": b"", pen: None, f"{pen}/ready": None, f"{pen}/infer": image}
    assert {served.ask(path, body, {})[0] for path, body in private.items()} == {401}
    assert {served.ask(path, None, {})[0] for path in ("/health", "/v2/health/live", "/v2/health/ready")} == {200}


def test_an_open_address_needs_a_token(model):
    with pytest.raises(acclimate.InputError, match="needs a token"):
        acclimate.serve(model, host="0.0.0.0")


def test_images_whose_traits_overflow_leave_the_metrics_whole(serve):
    """A network that was wrapped with inputs on a scale of its own takes values of that size."""
    x = 1e20 * toy_data(32)[0]
    model = acclimate.Adaptable(small_net(), example=x)
    model.update("source", signature=Signature.of(traits(x / 1e20)))
    served = serve(model)
    assert served.ask("/v2/models/source/infer", tensor(torch.cat([x[:16] / 1e20, -x[:1]])))[0] == 200
    assert served.drift("source", "appearance") < 1


def test_a_tensor_is_taken_as_it_is_declared_or_not_at_all(serve):
    served = serve(small_model())
    grey = np.full((1, 3, 8, 8), 0.5)
    stray = np.full((1, 3, 64, 64), 0.5)
    stray[0, 0, 0, 0] = 30
    faults = [
        (tensor(grey[0]), "takes a batch: [-1, 3, 8, 8]"),
        (tensor(grey, "UINT8"), "whole numbers"),
        (tensor(grey + 255.5, "UINT8"), "whole numbers"),
        (tensor(grey - 1e20), "from 0 to 1"),
        (tensor(grey + 2), "from 0 to 1"),
        (tensor(np.concatenate([grey + 1.2, *[grey] * 9])), "from 0 to 1"),
        (tensor(stray), "from 0 to 1"),
        (tensor(grey + 1e300), "infinite"),
    ]
    for body, cause in faults:
        status, answer = served.ask("/v2/models/source/infer", body)
        assert (status, cause in answer["error"]) == (400, True)
    noisy = grey + np.random.default_rng(0).normal(0, 0.3, grey.shape)
    for body in (tensor(noisy), tensor(2 * grey, "UINT8")):
        assert served.ask("/v2/models/source/infer", body)[0] == 200
    raw = served.send("/v2/models/source/infer", grey.astype("<f4").tobytes(), TOKEN | {JSON_LENGTH: "0"})
    with contextlib.closing(raw):
        assert raw.getresponse().status == 200


@pytest.mark.parametrize("kind", ["norm", "residual", "filter"])
def test_the_server_measures_the_drift_that_the_command_does(kind, serve):
    """In batches of two domains, which take one pass or two."""
    model = small_model()
    x, y = toy_data(32)
    for name, images in {"a": x, "b": x / 4, "other": x.sort(2).values}.items():
        acclimate.adapt(model, (images, y), name, kind=kind, steps=2, precision="fp32")
    for name in "ab":  # so that no score is 0
        model.update(name, appearance=model.domain("other").appearance)
    model.remove("other")
    served = serve(model)
    new = torch.stack([x, x / 4], 1).flatten(0, 1)
    answer = served.ask("/v2/models/auto/infer", tensor(new))[1]
    domains = answer["parameters"]["domain"].split(",")
    assert answer["outputs"][0]["data"] == pytest.approx(model.predict(new, domains).flatten().tolist(), abs=1e-5)
    for name in "ab":
        own = new[[domain == name for domain in domains]]
        sample = Sample.of(model.task, *seen_by(model, name, own))
        wanted = departure(model, model.domain(name), sample)
        assert wanted["content"] > 0
        assert {cause: served.drift(name, cause) for cause in wanted} == pytest.approx(wanted, rel=1e-3)


def seen_by(model, name, images):
    with torch.no_grad():
        return traits(images), Network(model.view(name), model, Runtime.choose("cpu", "fp32")).summary(images)


def test_a_file_with_the_same_tensors_brings_its_own_record(pens, folder, serve):
    model, _, pen = pens
    served = serve(acclimate.load(PRINTED), folder)
    served.ask("/v2/models/pen/infer", tensor(pen[:40, None], "UINT8"))
    assert served.drift("pen", "appearance") < 1
    model = model.on(model.device)
    model.put("pen", replace(model.domain("chalk"), adapter=model.adapter("pen")))
    model.save_adapter("pen", folder / "pen.safetensors")
    until(lambda: served.drift("pen", "appearance") > 1)
    assert served.ask("/predict?domain=auto", png(255 - pen[0]))[1]["domain"] == "pen"


def test_a_failing_disk_drops_no_adapter_for_good(pens, folder, serve, monkeypatch, caplog):
    def failing(function):
        def fail(path, *rest, **options):
            if broken.is_set() and str(path).endswith(".safetensors"):
                failures.append(path)
                raise OSError(errno.EIO, "Input/output error")
            return function(path, *rest, **options)

        return fail

    def statuses():
        return [served.ask(f"/predict?domain={name}", blank(8, 8))[0] for name in ("pen", "chalk", "auto")]

    base = acclimate.load(PRINTED)
    failures = []
    broken = threading.Event()
    broken.set()
    monkeypatch.setattr(shutil, "copyfile", failing(shutil.copyfile))
    monkeypatch.setattr(os, "stat", failing(os.stat))
    served = serve(base, folder)
    assert [served.ask(f"/v2/health/{probe}")[0] for probe in ("live", "ready")] == [200, 503]
    assert statuses() == [503, 404, 503]
    broken.clear()
    until(lambda: served.ask("/v2/health/ready")[0] == 200)

    broken.set()
    (folder / "chalk.safetensors").write_bytes((pens[1] / "chalk.safetensors").read_bytes())
    failures.clear()
    until(lambda: len(failures) > 20)
    assert statuses() == [200, 503, 200]
    assert (served.ask("/v2/health/ready")[0], served.metrics()["failing_files"]) == (200, 2)
    assert caplog.text.count("Refused chalk") == 1
    broken.clear()
    until(lambda: statuses() == [200] * 3 and not served.metrics()["failing_files"])


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_stay_on_their_line_and_series_stay_few(serve, tmp_path, caplog):
    model = acclimate.Adaptable(nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64)), example=torch.zeros(1, 1, 8, 8))
    model.add("site")
    for name in ("two\nlines", "not-\udcffutf-8"):
        model.save_adapter("site", tmp_path / "file")
        (tmp_path / "file").rename(tmp_path / f"{name}.safetensors")
    caplog.set_level("INFO", "acclimate.serve")
    served = serve(model, tmp_path)
    assert [message.partition(" with")[0].partition(":")[0] for message in caplog.messages] == [
        "Refused not-\\udcffutf-8.safetensors",
        "Serving 'two\\nlines'",
    ]
    served.ask("/v2/models/site/infer", tensor(np.eye(64).reshape(64, 1, 8, 8)))
    counts = [count for key, count in served.metrics().items() if key.startswith("predictions_total")]
    assert sorted(counts) == [1] * 20 + [44]


class Gate(nn.Module):
    """Holds up the pass of each full tile until it is let through."""

    entered = 0
    opened = threading.Event()
    fault = None

    def forward(self, x):
        if Gate.fault:
            raise Gate.fault
        if x.shape[3] == 768:
            Gate.entered += 1
            assert Gate.opened.wait(30)
        return x


@pytest.fixture
def segmenter(monkeypatch):
    monkeypatch.setattr(Gate, "entered", 0)
    monkeypatch.setattr(Gate, "opened", threading.Event())
    net = nn.Sequential(Gate(), nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2))
    yield acclimate.Adaptable(net, example=torch.zeros(1, 3, 16, 16), task="segmentation")
    Gate.opened.set()


def test_a_segmenter_answers_with_a_mask(segmenter, serve):
    image = np.random.default_rng(0).integers(0, 256, (200, 133, 3), np.uint8)
    served = serve(segmenter)
    (wanted,) = acclimate.predict(segmenter, image[None], precision="fp32").masks
    assert base64.b64decode(served.ask("/predict", png(image))[1]["mask"]) == wanted
    answer = served.ask("/v2/models/source/infer", tensor(image[None], "UINT8"))[1]
    assert answer["outputs"][0]["data"] == np.array(Image.open(io.BytesIO(wanted))).ravel().tolist()


def test_a_detector_answers_with_boxes_and_has_drift_scores(serve):
    model = own_detector()
    images, _ = scenes(16)
    acclimate.adapt(model, images, "site", method="adabn")
    served = serve(model)
    wide = scenes(1, width=48)[0]
    assert len(served.ask("/predict?domain=source", png(wide[0].permute(1, 2, 0).numpy()))[1]["boxes"]) == 2
    boxes = served.ask("/v2/models/site/infer", tensor(images, "UINT8"))[1]["outputs"][0]
    assert (boxes["name"], boxes["shape"][::2]) == ("boxes", [16, 6])
    assert max(served.drift("site", cause) for cause in ("frozen", "appearance", "content")) < 1


def test_a_photo_is_small_unless_it_takes_many_passes(segmenter):
    for model, is_small in ((own_detector(), True), (segmenter, False)):
        with contextlib.closing(Lanes(model, Runtime.choose("cpu", "fp32"), 16)) as lanes:
            assert (lanes.lane_for([640 * 480]) is lanes.small) == is_small
            assert lanes.lane_for([4000 * 3000]) is lanes.large


def test_large_images_wait_by_their_pixels_and_go_with_their_clients(segmenter, serve, monkeypatch, request):
    def counting(model, given, sizes):
        decoded.extend(sizes)
        images = images_of(model, given, sizes)
        held.extend(map(weakref.ref, images))
        return images

    decoded = []
    held = []
    gc.disable()  # an image must go with its request, and not at some later collection
    request.addfinalizer(gc.enable)
    images_of = requests.images_of
    monkeypatch.setattr(requests, "images_of", counting)
    monkeypatch.setattr(requests, "MAX_PIXELS", 100_000)
    served = serve(segmenter, queue=8)
    large = blank(4000, 16)  # of seven tiles
    gone = [served.send("/predict", large) for _ in range(6)]
    until(lambda: Gate.entered)
    probe = served.send("/predict", large)
    refused = select.select([connection.sock for connection in (*gone, probe)], [], [], 30)[0]
    assert [sock.recv(12) for sock in refused] == [b"HTTP/1.1 503"]
    assert served.ask("/predict", blank(16, 16))[0] == 200  # while the large one is still inside the network

    for connection in (*gone, probe):
        connection.close()
    until(lambda: served.metrics().get('requests_total{domain="source",status="499"}') == 5)
    Gate.opened.set()
    until(lambda: served.metrics().get('requests_total{domain="source",status="499"}') == 6)
    assert (decoded, Gate.entered) == ([64_000, 256], 1)
    assert served.ask("/predict", large)[0] == 200
    until(lambda: [image() is None for image in held] == [True] * 3)


def test_stalled_uploads_hold_up_no_other_long_body(serve, monkeypatch):
    monkeypatch.setattr(exchange, "FREE_BYTES", 100)
    monkeypatch.setattr(exchange, "BODY_BYTES", 1000)
    served = serve(small_model())
    pixels = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    long = png(pixels)
    stalled = [served.begin("/predict", len(long)) for _ in range(3)]
    for connection in stalled:
        connection.send(long[:200])
    assert served.ask("/predict", long)[0] == 200
    assert served.ask("/v2/models/source/infer", tensor(torch.from_numpy(pixels)[None], "UINT8"))[0] == 200
    for connection in stalled:
        connection.send(long[200:])
    assert [connection.getresponse().status for connection in stalled] == [200] * 3


def test_a_lack_of_memory_is_a_503(segmenter, serve, monkeypatch):
    def no_room(*_):
        raise MemoryError

    served = serve(segmenter)
    image = blank(16, 16)
    with pytest.raises(RuntimeError) as real:
        torch.empty(2**60, dtype=torch.uint8)
    for owner, name, fault in ((Gate, "fault", real.value), (PngImagePlugin.PngImageFile, "load", no_room)):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, fault)
            assert served.ask("/predict", image) == (
                503,
                {"error": "The server is short of memory. Try again shortly."},
            )
        assert served.ask("/predict", image)[0] == 200


def unread(served):
    """A request whose answer is longer than the sockets' buffers."""
    files = [base64.b64encode(blank(700, 700)).decode()] * 8
    connection = served.send("/v2/models/source/infer", tensor(files, "BYTES"))
    assert select.select([connection.sock], [], [], 30)[0]
    return connection


def test_stalled_connections_are_closed_and_idle_ones_are_kept(segmenter, serve, monkeypatch):
    def let_pass(seconds):
        """On the server's clock, once it has taken in what was sent. Real waits would be long, or race with it."""
        assert served.ask("/health")[0] == 200
        skipped.append(seconds)
        assert served.ask("/health")[0] == 200

    skipped = []
    monkeypatch.setattr(asyncio.BaseEventLoop, "time", lambda loop: time.monotonic() + sum(skipped))
    served = serve(segmenter)
    idle = served.send("/health")
    assert idle.getresponse().read()
    slow = served.send("/predict", blank(800, 16))  # the server is the slow one here
    silent = [served.silent(), served.silent(b"POST /pre"), served.silent(b"GET /health HTTP/1.1\r\n\r\nGET /he")]
    bodiless = served.begin("/predict", 100)
    until(lambda: Gate.entered)
    let_pass(30)
    assert bodiless.getresponse().status == 408
    for connection in silent:
        connection.settimeout(10)  # or the real 30 seconds could pass for the skipped ones
        with contextlib.suppress(ConnectionResetError):
            while connection.recv(1000):
                pass
    let_pass(570)  # in all, as long as Google's load balancer keeps a connection
    idle.request("GET", "/health")
    assert idle.getresponse().status == 200
    Gate.opened.set()
    assert slow.getresponse().status == 200
    deaf = unread(served)
    for _ in range(3):  # a socket's buffer may still grow, which counts as reading
        let_pass(30)
    with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
        deaf.getresponse().read()


def test_no_client_can_hold_up_a_stop(segmenter, serve, monkeypatch):
    monkeypatch.setattr(server, "STOP_SECONDS", 0.1)
    monkeypatch.setattr(connections, "STALL_SECONDS", 1000)
    served = serve(segmenter)
    unread(served)
    stalled = served.begin("/predict", 100)
    assert served.ask("/health")[0] == 200
    served.stop()
    assert stalled.getresponse().status == 503


def test_an_allowance_serves_in_order_and_survives_cancelling():
    async def run():
        async def hold(name, amount):
            async with allowance.share(amount) as keep:
                keeps[name] = keep
                await asyncio.Event().wait()

        async def holders():
            await asyncio.sleep(0.001)
            await asyncio.sleep(0.001)
            return "".join(keeps)

        allowance = Allowance(10)
        keeps = {}
        tasks = {name: asyncio.create_task(hold(name, n)) for name, n in zip("abcde", (6, 6, 1, 9, 99), strict=True)}
        assert await holders() == "a"  # c would fit, but must not overtake b for ever
        tasks["b"].cancel()
        assert await holders() == "ac"
        keeps["a"](0)
        assert await holders() == "acd"
        for name in "acd":
            tasks[name].cancel()
        assert await holders() == "acde"

    asyncio.run(run())
