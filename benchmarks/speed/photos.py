"""Time and memory on 5,000 and 50,000 photos. Needs Linux, and 10 GB of disk for the decoded cache.

    python -m benchmarks.speed.photos [FOLDER_OF_CLASS_FOLDERS [NET]]

The photos, by default Office-31's, are linked over and over to make up the numbers. Each size trains a head, which
reads, decodes and runs every photo once.
Memory is the most anonymous memory seen, so it leaves out the file cache.
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def anonymous_bytes(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((1024 * int(line.split()[1]) for line in lines if line.startswith("RssAnon")), 0)


def main(photos=None, net="timm:mobilenetv3_small_100.lamb_in1k"):
    photos = photos or Path(os.environ["ACCLIMATE_DATA"], "office31", "amazon")
    files = sorted(Path(photos).resolve().glob("*/*.jpg"))
    print("| Photos | Seconds | Peak GB |\n|---|---|---|")
    for count in (5000, 50_000):
        with tempfile.TemporaryDirectory() as folder:
            for number, file in zip(range(count), itertools.cycle(files)):
                link = Path(folder, "photos", file.parent.name, f"{number}.jpg")
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(file)
            command = [sys.executable, "-m", "acclimate", "train", "photos", "--net", net, "--head-only", "--out", "m"]
            start, peak, environment = time.perf_counter(), 0, os.environ | {"ACCLIMATE_CACHE": folder}
            with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL) as child:
                while child.poll() is None:
                    peak = max(peak, anonymous_bytes(child.pid))
                    time.sleep(0.05)
            if child.returncode:
                sys.exit(child.returncode)
            print(f"| {count:,} | {time.perf_counter() - start:.0f} | {peak / 1e9:.2f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
