"""`acclimate serve` against a FastAPI handler that swaps state dicts, and against the bare network.

Prints the tables in docs/results-serving.md. Needs Linux, FastAPI, timm, the extra `serve` and $ACCLIMATE_DATA.
Rates are by the processor time of all of a server's threads, so a spare core for decoding cannot flatter it.
"""

import contextlib
import copy
import http.client
import io
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import uvicorn
from fastapi import FastAPI, Request
from PIL import Image
from safetensors.torch import load_file

import acclimate
from acclimate import cli
from acclimate.data.preprocessing import normalise

CLIENTS, DOMAINS, BATCH = 32, 64, 16
REQUESTS, ROUNDS = 96, 3
SOAK = 8000  # requests


def plain_server(folder, port):
    from timm.data import create_transform

    net, transform = acclimate.load(f"{folder}/base").net.eval(), create_transform(224, crop_pct=0.95)
    adapters = {file.stem: load_file(file) for file in Path(folder, "adapters").glob("*.safetensors")}
    app = FastAPI()

    @app.post("/predict")
    async def predict(domain: str, request: Request):
        image = transform(Image.open(io.BytesIO(await request.body())).convert("RGB"))
        net.load_state_dict(adapters[domain], strict=False)
        with torch.inference_mode():
            return {"label": int(net(image[None]).argmax())}

    uvicorn.run(app, port=int(port), log_level="warning")


def deploy(model, folder, domains):
    model.save(f"{folder}/base")
    Path(folder, "adapters").mkdir()
    for number in range(domains):
        model.add("site")
        with torch.no_grad():
            for tensor in model.domain("site").adapter.parameters():
                tensor.mul_(1 + 0.01 * torch.randn_like(tensor))
        model.save_adapter("site", f"{folder}/adapters/{number}.safetensors")
        model.remove("site")


@dataclass(frozen=True)
class Server:
    title: str
    domains: int
    port: int
    process: int

    def kilobytes(self):
        return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{self.process}/status").read_text())[1])

    def cpu_seconds(self):
        user, system = Path(f"/proc/{self.process}/stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


@contextlib.contextmanager
def served(model, domains, plain=False):
    with tempfile.TemporaryDirectory() as folder:
        deploy(model, folder, domains)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        ours = ["-m", "acclimate", "serve", f"{folder}/base", "--adapters", f"{folder}/adapters", "--port", str(port)]
        line = [__file__, folder, str(port)] if plain else ours
        with subprocess.Popen([sys.executable, *line], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as child:
            try:
                while child.poll() is None:
                    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                        break
                    time.sleep(0.2)
                yield Server("FastAPI, swapping state dicts" if plain else "`serve`", domains, port, child.pid)
            finally:
                child.terminate()


def load(server, files, requests):
    """Each client waits for its answer, then sends the next image. Returns the rate, and each request's seconds."""

    def client(first):
        waits = []
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
            for number in range(first, requests, CLIENTS):
                start = time.perf_counter()
                connection.request("POST", f"/predict?domain={number % server.domains}", files[number % len(files)])
                json.loads(connection.getresponse().read())["label"]
                waits.append(time.perf_counter() - start)
        return waits

    start = server.cpu_seconds()
    with ThreadPoolExecutor(CLIENTS) as pool:
        waits = np.concatenate(list(pool.map(client, range(CLIENTS))))
    return requests / (server.cpu_seconds() - start), waits


@torch.inference_mode()
def bare(model):
    """In the layout that `serve` uses, which is the faster one on a CPU."""
    net = copy.deepcopy(model.net).eval().to(memory_format=torch.channels_last)
    batch = normalise(torch.rand(BATCH, 3, 224, 224), model.preprocessing).to(memory_format=torch.channels_last)
    net(batch)
    start = time.process_time()
    for _ in range(REQUESTS // BATCH):
        net(batch)
    return REQUESTS / (time.process_time() - start)


def main():
    cli._keep_freed_memory()
    photos = sorted(Path(os.environ["ACCLIMATE_DATA"], "imagenet-sample/images").iterdir())[:100]
    model, files = acclimate.load("timm:resnet18.a1_in1k"), [photo.read_bytes() for photo in photos]
    with served(model, DOMAINS) as many, served(model, DOMAINS, plain=True) as plain:
        limits, loads = [], {server: [] for server in (many, plain)}
        for server in loads:
            load(server, files, CLIENTS)
        # The cases take turns, so that a slow minute cannot fall on one of them alone.
        for _ in range(ROUNDS):
            limits.append(bare(model))
            for server, found in loads.items():
                found.append(load(server, files, REQUESTS))
        print("| Server | Domains | Images a processor second | Of the bare network (range) | p50, ms | p99, ms | GB |")
        print("|---" * 7 + f"|\n| The bare network, in batches of {BATCH} | | {np.median(limits):.1f} | | | | |")
        for server, found in loads.items():
            rates, waits = zip(*found, strict=True)
            low, share, high = 100 * np.percentile(np.divide(rates, limits), (0, 50, 100))
            p50, p99 = 1000 * np.percentile(waits, (50, 99))
            speed = f"{np.median(rates):.1f} | {share:.0f}% ({low:.0f} to {high:.0f}) | {p50:.0f} | {p99:.0f}"
            print(f"| {server.title} | {server.domains} | {speed} | {server.kilobytes() / 1e6:.2f} |")

    # A small network, or the requests would take a quarter of an hour.
    small = acclimate.train(acclimate.Data("rendered:test", limit=200), "digit-8", steps=5)
    thumbnail = io.BytesIO()
    Image.open(photos[0]).resize((32, 32)).save(thumbnail, "PNG")
    print("\n| Requests to `digit-8` so far | Requests a processor second | MB |\n|---|---|---|")
    with served(small, DOMAINS) as server:
        for done in range(SOAK // 4, SOAK + 1, SOAK // 4):
            rate, _ = load(server, [thumbnail.getvalue()], SOAK // 4)
            print(f"| {done:,} | {rate:.0f} | {server.kilobytes() / 1e3:.0f} |", flush=True)


if __name__ == "__main__":
    plain_server(*sys.argv[1:]) if sys.argv[1:] else main()
