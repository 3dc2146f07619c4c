"""A bad day for `acclimate serve`, on loopback: ordinary, huge, slow and vanishing clients, while adapters are swapped
and the disk fails now and then. Then the cost of routing among 1,000 adapters.

Prints the tables in docs/results-serving.md. Needs Linux, timm, the extra `serve` and $ACCLIMATE_DATA.
Quiet and bad spells take turns, so that other work on the machine falls on both alike. It takes about ten minutes.
"""

import base64
import contextlib
import errno
import http.client
import io
import itertools
import json
import os
import re
import resource
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import acclimate
from acclimate import cli

ROUNDS, QUIET_SECONDS, BAD_SECONDS = 3, 6, 12
CLIENTS, PAUSE = 2, 0.1  # ordinary ones, and their seconds between requests
HUGE_SIDE, VANISHING = 7000, 12
HEADROOM = 1500 * 2**20  # bytes that the server may allocate beyond its idle size
ADAPTERS, ROUTED = 1000, 300


def faulty_server(flag, *arguments):
    """The real command, whose reads of adapters fail while the file `flag` exists."""

    def failing(function):
        def fail(path, *rest, **options):
            if "/adapters" in str(path) and os.access(flag, os.F_OK):
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return function(path, *rest, **options)

        return fail

    shutil.copyfile = failing(shutil.copyfile)
    os.stat = failing(os.stat)
    sys.argv[1:] = ["serve", *arguments]
    cli.main()


class Server(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.flag = folder / "disk fails"
        line = [folder / "base", "--adapters", folder / "adapters", "--port", "0", "--precision", "fp32", "--json"]
        log = self.enter_context((folder / "log").open("w"))
        self.process = subprocess.Popen(
            [sys.executable, __file__, self.flag, *line], stdout=subprocess.PIPE, stderr=log
        )
        self.enter_context(self.process)
        self.callback(self.process.kill)
        self.port = int(json.loads(self.process.stdout.readline())["url"].rpartition(":")[2])

    def megabytes(self, field):
        return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]) / 1000

    def cap_memory(self):
        limit = int(1e6 * self.megabytes("VmData")) + HEADROOM
        resource.prlimit(self.process.pid, resource.RLIMIT_DATA, (limit, limit))
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")  # the peak counts from here

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=1200)

    def send(self, body, path="/predict?domain=site"):
        connection = self.connect()
        connection.request("POST", path, body)
        return connection


def encoded(picture, kind):
    picture.save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


class Day:
    """Every answer is checked against `predict` under the adapter that it names."""

    def __init__(self, model, files, folder):
        self.folder = folder
        self.files = files
        self.huge = encoded(Image.new("RGB", (HUGE_SIDE, HUGE_SIDE), "teal"), "png")
        self.counts = Counter()
        self.wanted = {}
        self.long_waits = []
        (folder / "images").mkdir()
        (folder / "adapters").mkdir()
        for number, file in enumerate(files):
            (folder / "images" / f"{number:03}.png").write_bytes(file)
        model.save(folder / "base")
        for name, noise in (("first", None), ("second", "gaussian:0.2")):
            acclimate.adapt(model, acclimate.Data(folder / "images", noise=noise), name, method="adabn")
            model.save_adapter(name, folder / name)
            self.wanted[model.digest(name)] = acclimate.predict(model, folder / "images", name, precision="fp32")
        self.deploy("first")

    def deploy(self, name):
        shutil.copyfile(self.folder / name, self.folder / "adapters/site.safetensors")

    def check(self, connection, number):
        """The answer to a valid request."""
        try:
            response = connection.getresponse()
            answer = json.loads(response.read())
        except (OSError, http.client.HTTPException):
            response = None
        self.counts["requests"] += 1
        if response is None or response.status != 200:
            self.counts["lost"] += 1
        elif number is None:
            self.counts["huge"] += 1
        else:
            wanted = self.wanted[answer["adapter"]]
            right = answer["label"] == wanted.labels[number]
            right &= np.isclose(answer["confidence"] or np.nan, wanted.confidences[number], atol=1e-3, equal_nan=True)
            if wanted.masks:
                pair = (base64.b64decode(answer["mask"]), wanted.masks[number])
                found, mask = (np.array(Image.open(io.BytesIO(file))) for file in pair)
                right &= (found == mask).mean() > 0.999  # rounding decides a tie
            self.counts["wrong"] += not right
            self.counts[answer["adapter"]] += 1

    def ordinary(self, server, over):
        waits = []
        with contextlib.closing(server.connect()) as connection:
            for number in itertools.cycle(range(len(self.files))):
                if over.wait(PAUSE * np.random.default_rng().uniform(0.5, 1.5)):
                    return waits
                start = time.perf_counter()
                connection.request("POST", "/predict?domain=site", self.files[number])
                self.check(connection, number)
                waits.append(time.perf_counter() - start)

    def vanishing(self, server, over):
        while not over.is_set():
            connections = [server.send(self.huge) for _ in range(VANISHING)]
            over.wait(2)
            for connection in connections:
                connection.close()
            self.counts["vanished"] += VANISHING

    def patient(self, server, over):
        with contextlib.closing(server.send(self.huge)) as connection:
            self.check(connection, None)

    def slow(self, server, over, seconds):
        with contextlib.closing(server.connect()) as connection:
            connection.request("POST", "/predict?domain=site", None, {"Content-Length": len(self.files[0])})
            for piece in np.array_split(np.frombuffer(self.files[0], np.uint8), 20):
                over.wait(seconds / 20)
                connection.send(piece.tobytes())
            self.check(connection, 0)

    def stalled(self, server, over):
        """Three uploads stop after 2 MB of 30. A valid upload of 2 MB must not wait for them."""
        with contextlib.ExitStack() as stack:
            for _ in range(3):
                connection = stack.enter_context(contextlib.closing(server.connect()))
                connection.request("POST", "/predict?domain=site", bytes(2**21), {"Content-Length": 30 * 2**20})
            start = time.perf_counter()
            self.check(stack.enter_context(contextlib.closing(server.send(self.files[0] + bytes(2**21)))), 0)
            self.long_waits.append(time.perf_counter() - start)
            over.wait()

    def operator(self, server, over):
        for name in itertools.cycle(("second", "first")):
            server.flag.touch()
            self.deploy(name)
            over.wait(1.5)
            server.flag.unlink()
            with contextlib.closing(server.connect()) as connection:
                connection.request("GET", "/metrics")
                self.counts["lost"] += connection.getresponse().status != 200
            if over.wait(2):
                return

    def spell(self, server, seconds, troubles=()):
        """The ordinary requests' seconds. They go on until every trouble is over."""
        calm = threading.Event()
        over = threading.Event()
        with ThreadPoolExecutor(CLIENTS + len(troubles)) as pool:
            clients = [pool.submit(self.ordinary, server, over) for _ in range(CLIENTS)]
            try:
                running = [pool.submit(trouble, server, calm) for trouble in troubles]
                time.sleep(seconds)
                calm.set()
                for trouble in running:
                    trouble.result()
            finally:
                calm.set()
                over.set()
        return [wait for client in clients for wait in client.result()]

    def stop(self, server):
        """Under the worst that clients can do: send half a body, read no answer, and wait for huge images."""
        stalled = server.connect()
        stalled.request("POST", "/predict?domain=site", b"half", {"Content-Length": 8})
        deaf = server.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        deaf.sendall(b"GET /metrics HTTP/1.1\r\n\r\n" * 2000)
        waiting = [server.send(self.huge) for _ in range(2)]
        time.sleep(2)
        start = time.perf_counter()
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
        for connection in (stalled, *waiting):
            connection.close()
        return time.perf_counter() - start


def soak(title, model, files):
    with tempfile.TemporaryDirectory() as folder:
        day = Day(model, files, Path(folder))
        with Server(day.folder) as server:
            day.spell(server, 1)
            idle = server.megabytes("VmRSS")
            server.cap_memory()
            for _ in range(50):
                server.enter_context(socket.create_connection(("127.0.0.1", server.port)))  # silent ones
            quiet, bad = [], []
            for number in range(ROUNDS):
                quiet += day.spell(server, QUIET_SECONDS)
                # Slow clients end at different times. A burst of valid requests is load, which no quiet spell has.
                slow = [partial(day.slow, seconds=BAD_SECONDS * share) for share in (0.2, 0.4, 0.6, 0.8)]
                troubles = [day.vanishing, day.stalled, day.operator, *slow, *[day.patient] * (number == 1)]
                bad += day.spell(server, BAD_SECONDS, troubles)
            peak = server.megabytes("VmHWM")
            seconds = day.stop(server)
        log = (day.folder / "log").read_text()
    calm, worst = (1000 * np.percentile(waits, 99) for waits in (quiet, bad + day.long_waits))
    counts = f"{day.counts['requests']:,} | {day.counts['wrong']} | {day.counts['lost']} | {day.counts['vanished']}"
    waits = f"{calm:.0f} | {worst:.0f} ({worst / calm:.1f}×)"
    print(f"| {title} | {counts} | {idle:.0f} | +{peak - idle:.0f} | {waits} | {seconds:.0f} |", flush=True)
    assert all(day.counts[digest] for digest in day.wanted), "the adapter was never swapped"
    assert "Input/output error" in log, "the disk never failed"
    assert "Traceback" not in log, log


def routing():
    """With a small network, beside which routing weighs most. Each adapter has a signature of its own."""
    images = acclimate.Data("rendered:test", limit=64)
    model = acclimate.train(images, "digit-8", steps=5)
    acclimate.adapt(model, images, "site", method="adabn")
    signature = model.domain("site").signature
    file = encoded(Image.effect_noise((32, 32), 40), "png")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model.save(folder / "base")
        for number in range(ADAPTERS):
            mean = (torch.tensor(signature.mean) + 0.1 * torch.randn(len(signature.mean))).tolist()
            model.update("site", signature=signature.model_copy(update={"mean": tuple(mean)}))
            model.save_adapter("site", folder / "adapters" / f"{number}.safetensors")
        waits = {"7": [], "auto": []}
        with Server(folder) as server, contextlib.closing(server.connect()) as connection:
            for domain in [*waits] * ROUTED:
                start = time.perf_counter()
                connection.request("POST", f"/predict?domain={domain}", file)
                json.loads(connection.getresponse().read())["label"]
                waits[domain].append(time.perf_counter() - start)
    named, routed = (1000 * np.median(found) for found in waits.values())
    print("\n| Adapters of `digit-8` | By name, ms | `auto`, ms | Ratio |\n|---|---|---|---|")
    print(f"| {ADAPTERS:,} | {named:.1f} | {routed:.1f} | {routed / named:.2f} |")


def main(*parts):
    cli._keep_freed_memory()
    torch.manual_seed(0)
    root = Path(os.environ["ACCLIMATE_DATA"])
    headings = ["Server", "Valid requests", "Wrong", "Lost", "Huge ones abandoned", "Idle, MB", "Peak, MB"]
    headings += ["Quiet p99, ms", "Bad p99, ms", "SIGTERM, s"]
    print(f"| {' | '.join(headings)} |\n" + "|---" * len(headings) + "|")
    photos = [photo.read_bytes() for photo in sorted((root / "imagenet-sample/images").iterdir())[:16]]
    if "classifier" in parts or not parts:
        soak("ResNet-18", acclimate.load("timm:resnet18.a1_in1k"), photos)
    if "segmenter" in parts or not parts:
        streets = root / "camvid/day/train"
        model = acclimate.train(acclimate.Data(streets / "images", masks=streets / "masks", limit=16), "unet", steps=10)
        soak("`unet`", model, [photo.read_bytes() for photo in sorted((streets / "images").iterdir())[:16]])
    if "detector" in parts or not parts:
        cells = root / "detection/cells/pbc/train"
        model = acclimate.train(cells, "centernet", steps=100)
        soak("`centernet`", model, [photo.read_bytes() for photo in sorted((cells / "images").iterdir())[:16]])
    if "large-detector" in parts or not parts:
        frames = [encoded(Image.open(io.BytesIO(photo)).convert("RGB").resize((640, 480)), "jpeg") for photo in photos]
        model = acclimate.load("hf:facebook/detr-resnet-50", size=256)
        acclimate.profile(
            model, acclimate.Data(root / "imagenet-sample/images", limit=16)
        )  # its batch norms are frozen
        soak("DETR, 640×480 photos", model, frames)
    if "routing" in parts or not parts:
        routing()
    print(f"\nThe machine's load at the end: {os.getloadavg()[1]:.1f}, on {os.cpu_count()} cores.")


if __name__ == "__main__":
    faulty_server(*sys.argv[1:]) if "--adapters" in sys.argv else main(*sys.argv[1:])
