"""The memory that segmentation takes, on CamVid. Needs Linux and $ACCLIMATE_DATA.

    python -m benchmarks.tasks.segmentation

Prints a table in docs/results.md.
"""

import os
import shutil
import tempfile
from pathlib import Path

from PIL import Image

from benchmarks.speed.main_job import run

ROOT = Path(os.environ["ACCLIMATE_DATA"], "camvid").resolve()


def memory():
    print("\n| Command | Images | Peak GB |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        run(f"train {ROOT}/day/train --task segmentation --limit 32 --steps 5 --out base", folder)
        for copies in (1, 10):
            for number in range(copies):
                for part in ("images", "masks"):
                    shutil.copytree(ROOT / "dusk/train" / part, Path(folder, f"site{copies}", part, str(number)))
            for line in ("adapt base {} --unlabelled --steps 10 --out adapter", "eval base {}"):
                peak = run(line.format(f"site{copies}"), folder)[2]
                print(f"| `{line.split()[0]}` | {62 * copies} | {peak:.2f} |", flush=True)
        Path(folder, "large").mkdir()
        Image.open(next((ROOT / "dusk/test/images").iterdir())).resize((4000, 3000)).save(f"{folder}/large/one.jpg")
        print(f"| `predict` | One of 4,000×3,000 | {run('predict base large --out masks', folder)[2]:.2f} |")


if __name__ == "__main__":
    memory()
