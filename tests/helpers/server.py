"""A running server, and requests for it."""

import contextlib
import http.client
import io
import json
import queue
import socket
import threading
import time

import numpy as np
import pytest
from PIL import Image

import acclimate
from acclimate.serving import fleet

uvicorn = pytest.importorskip("uvicorn")


TOKEN = {"Authorization": "Bearer open-sesame"}


def png(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def tensor(values, datatype="FP32"):
    values = np.asarray(values)
    return json.dumps({"inputs": [{"shape": values.shape, "datatype": datatype, "data": values.ravel().tolist()}]})


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Client(contextlib.ExitStack):
    def __init__(self, url):
        super().__init__()
        self.address = url.removeprefix("http://")

    def send(self, path, body=None, headers=TOKEN):
        connection = self.enter_context(contextlib.closing(http.client.HTTPConnection(self.address, timeout=30)))
        connection.request("GET" if body is None and "Content-Length" not in headers else "POST", path, body, headers)
        return connection

    def begin(self, path, length):
        return self.send(path, None, TOKEN | {"Content-Length": length})

    def ask(self, path, body=None, headers=TOKEN):
        with contextlib.closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            text = response.read().decode()
            return response.status, text if path == "/metrics" and response.status == 200 else json.loads(text)

    def metrics(self):
        lines = [line.rsplit(" ", 1) for line in self.ask("/metrics")[1].splitlines() if line.startswith("acclimate_")]
        return {name.removeprefix("acclimate_"): float(value) for name, value in lines}

    def drift(self, name, cause):
        return self.metrics().get(f'drift_score{{cause="{cause}",domain="{name}"}}')

    def silent(self, first_bytes=b""):
        host, port = self.address.split(":")
        connection = self.enter_context(socket.create_connection((host, port), timeout=30))
        connection.sendall(first_bytes)
        return connection


def serving(monkeypatch):
    """Starts `acclimate.serve`, and returns a client. Its `stop` does what SIGTERM does."""
    servers = []

    class Reachable(uvicorn.Server):
        def __init__(self, config):
            config.loop = "asyncio"  # whose clock a test can set
            super().__init__(config)
            servers.append(self)

    monkeypatch.setattr(uvicorn, "Server", Reachable)
    monkeypatch.setattr(fleet, "POLL_SECONDS", 0.02)
    with contextlib.ExitStack() as stack:

        def start(model, folder=None, **options):
            ready = queue.Queue()
            options |= {"port": 0, "precision": "fp32", "on_ready": ready.put}
            thread = threading.Thread(target=acclimate.serve, args=(model, folder), kwargs=options, daemon=True)
            thread.start()

            def stop():
                until(lambda: servers)
                servers[0].should_exit = True
                thread.join(30)
                assert not thread.is_alive()

            stack.callback(stop)
            client = stack.enter_context(Client(ready.get(timeout=30)["url"]))
            client.stop = stop
            return client

        yield start
