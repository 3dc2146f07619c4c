"""The tutorial's commands on all six pairs of Office-31. Needs Linux, timm and $ACCLIMATE_DATA.

Prints the table in docs/results-auto.md. Office-31 has no split, so a site is adapted to and scored on all its images.
Give pairs such as amazon:webcam to run only those.
"""

import itertools
import os
import statistics
import sys
import tempfile
from pathlib import Path

from main_job import run

SITES = ("amazon", "dslr", "webcam")


def main(pairs):
    print("| Pair | Unadapted | `auto` | Verdict | Chosen | Seconds | Peak GB |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "office31").symlink_to(Path(os.environ["ACCLIMATE_DATA"], "office31").resolve())
        scores = []
        for source, target in pairs or itertools.permutations(SITES, 2):
            if not Path(folder, source).exists():
                run(f"train office31/{source} --net timm:resnet18.a1_in1k --head-only --out {source}", folder)
            result, seconds, memory = run(f"adapt {source} office31/{target} --unlabelled --out adapter", folder)
            before, after = (
                100 * run(f"eval {source} office31/{target} {flag}", folder)[0]["accuracy"]
                for flag in ("", "--adapter adapter")
            )
            scores.append((before, after))
            facts = f"`{result['verdict']}` | {result['chosen']} | {seconds:.0f} | {memory:.1f}"
            print(f"| {source} → {target} | {before:.1f} | {after:.1f} | {facts} |", flush=True)
    print(f"| Mean | {' | '.join(f'{statistics.mean(column):.1f}' for column in zip(*scores, strict=True))} | | | | |")


if __name__ == "__main__":
    main([pair.split(":") for pair in sys.argv[1:]])
