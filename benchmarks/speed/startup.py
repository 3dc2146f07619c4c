"""CPU seconds for one image through `acclimate predict`, against a bare script that imports torch and runs the network.

Prints the table in docs/speed.md. Needs Linux.
"""

import compileall
import os
import statistics
import subprocess
import sys
import tempfile

import torch
from PIL import Image

import acclimate
from acclimate.backbones import builtin

ROUNDS = 7
BARE = "import torch; net = torch.load('net.pt', weights_only=False).eval(); net(torch.rand(1, 3, 32, 32)).argmax()"
CASES = {
    "`import torch`, then the network": ["-c", BARE],
    "`acclimate predict`": ["-m", "acclimate", "predict", "base.safetensors", "one.png", "--out", "one.csv"],
}


def cpu_seconds(words, folder):
    with subprocess.Popen([sys.executable, *words], cwd=folder, stdout=subprocess.DEVNULL) as child:
        _, status, usage = os.wait4(child.pid, 0)
    assert status == 0
    return usage.ru_utime + usage.ru_stime


def main():
    # pip has compiled torch. A checkout may have no bytecode, and would be compiled in every round.
    compileall.compile_dir(acclimate.__path__[0], quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        torch.save(builtin.build("digit-32", 10), f"{folder}/net.pt")
        acclimate.train(acclimate.Data("rendered:test", limit=200), steps=1).save(f"{folder}/base.safetensors")
        Image.new("RGB", (32, 32)).save(f"{folder}/one.png")
        # The cases take turns, so that a slow minute cannot fall on one of them alone.
        rounds = [[cpu_seconds(words, folder) for words in CASES.values()] for _ in range(ROUNDS)]
    medians = [statistics.median(tries) for tries in zip(*rounds, strict=True)]
    print("| Case | CPU seconds | Ratio |\n|---|---|---|")
    for title, seconds in zip(CASES, medians, strict=True):
        print(f"| {title} | {seconds:.2f} | {seconds / medians[0]:.2f} |")


if __name__ == "__main__":
    main()
