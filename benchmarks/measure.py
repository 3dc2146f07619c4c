"""Run the command behind a published table at one commit, and keep its record in docs/records. Needs $ACCLIMATE_DATA.

    python benchmarks/measure.py NAME...

The committed code is copied to runs/published/NAME and runs from there, so later edits cannot reach it. A study that
was stopped continues there. Remove that folder to measure a newer commit. tables.py then puts the record in the docs.
"""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

from acclimate.engine.runtime import Runtime
from acclimate.support.files import write_text

ROOT = Path(__file__).resolve().parents[1]
RECORDS = ROOT / "docs" / "records"
WIDE_CELLS = ("*/gaussian:0.3/gaussian:0.3", "*/salt-pepper:0.36/salt-pepper:0.36")
COMMANDS = {
    "wide": "acclimate study noise --config benchmarks/wide.toml" + "".join(f' --cells "{c}"' for c in WIDE_CELLS),
}
BULKY = ("curve", "points")  # of a study's records; only its own report draws them


def checkout(name):
    """The folder of a run, and its commit."""
    folder = ROOT / "runs" / "published" / name
    if not folder.exists():
        subprocess.run(["git", "clone", "--quiet", ROOT, folder], check=True)
    return folder, subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], cwd=folder, text=True).strip()


def measure(name):
    (folder, commit), (program, *words) = checkout(name), shlex.split(COMMANDS[name])
    study = program == "acclimate"
    data = Path(os.environ["ACCLIMATE_DATA"]).resolve()
    output = subprocess.check_output(
        [sys.executable, *(["-m", program, *words, "--out", "runs/study"] if study else words)],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(folder / "src"), "ACCLIMATE_DATA": str(data)},
        text=True,
    )
    head = {"command": COMMANDS[name], "commit": commit, "machine": Runtime.choose().describe()}
    rows = output.splitlines()
    if study:
        lines = [line for file in sorted(folder.glob("runs/study/*.jsonl")) for line in file.read_text().splitlines()]
        rows = [{key: value for key, value in json.loads(line).items() if key not in BULKY} for line in lines]
        head["study"] = json.loads((folder / "runs/study/study.json").read_text())
        for domain in head["study"].get("domains", {}).values():
            domain["samples"] = ""
    write_text(RECORDS / f"{name}.jsonl", "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in [head, *rows]))


if __name__ == "__main__":
    if not sys.argv[1:] or set(sys.argv[1:]) - set(COMMANDS):
        sys.exit(f"Name one or more of: {', '.join(COMMANDS)}.")
    for name in sys.argv[1:]:
        measure(name)
