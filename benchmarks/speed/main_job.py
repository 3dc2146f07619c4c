"""Accuracy, time and peak memory of the main job with default settings. Needs Linux and $ACCLIMATE_DATA.

Prints the table in docs/results.md. Each command runs as a process of its own, with an empty cache at the start. Give a
path to keep the trained model there.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RUNS = [
    ("svhn", "train svhn:train --net digit-32"),
    ("mnist", "adapt base mnist:train --method supervised"),
    ("usps", "adapt base usps:train --method supervised"),
    ("mnist", "adapt base mnist:train --unlabelled --method infomax"),
    ("mnist", "adapt base mnist:train --unlabelled --method adabn"),
]


def run(line: str, folder: str) -> tuple[dict, float, float]:
    """The command's result, its seconds and its peak memory in GB."""
    data = str(Path(os.environ["ACCLIMATE_DATA"]).resolve())
    environment = os.environ | {"ACCLIMATE_CACHE": folder, "ACCLIMATE_DATA": data}
    command = [sys.executable, "-m", "acclimate", *line.split(), "--json"]
    start = time.perf_counter()
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE) as child:
        output, _, usage = child.stdout.read(), *os.wait4(child.pid, 0)[1:]
    if not output:
        sys.exit(f"acclimate {line} failed")
    return json.loads(output), time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


def main() -> None:
    print("| Command | Before | After | Seconds | Peak GB | File, KiB |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, line in RUNS:
            trains = line.startswith("train")
            result, seconds, memory = run(f"{line} --out {'base' if trains else 'adapter'}", folder)
            scores = [
                f"{100 * run(f'eval base {name}:test {flag}', folder)[0]['accuracy']:.1f}"
                for flag in ([""] if trains else ["", "--adapter adapter"])
            ]
            before, after = ["", *scores][-2:]
            costs = f"{seconds:.0f} | {memory:.1f} | {result['bytes'] / 1024:.0f}"
            print(f"| `{line}` | {before} | {after} | {costs} |", flush=True)
        for path in sys.argv[1:]:
            shutil.copy(Path(folder, "base"), path)


if __name__ == "__main__":
    main()
