"""Run the command behind a published table at one commit, and keep its record in docs/records. Needs $ACCLIMATE_DATA.

    python benchmarks/measure.py NAME [FLAG]...

The committed code is copied to runs/published/NAME and runs from there, so later edits cannot reach it. A study that
was stopped continues there. Remove that folder to measure a newer commit. tables.py then puts the record in the docs.
Flags go to the command, such as `--device cuda:0 --devices 8` for a study on a GPU.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from formatting import tables_in

from acclimate.engine.runtime import Runtime
from acclimate.support.files import write_text

ROOT = Path(__file__).resolve().parents[1]
RECORDS = ROOT / "docs" / "records"
SCRIPTS = {
    "methods": ("infer", "mnist", "streams"),
    "papers": ("enrich", "filters", "office_transfer", "planted"),
    "serving": ("drift", "routing", "serve", "soak", "start"),
    "shipping": ("gate", "misreadings"),
    "speed": ("commands", "startup"),
}
COMMANDS = {name: f"python -m benchmarks.{folder}.{name}" for folder, names in SCRIPTS.items() for name in names} | {
    "speed": "python -m benchmarks.speed.step",
    "tasks": "python -m benchmarks.tasks.others",
    "drift-cameras": "python -m benchmarks.serving.drift cameras",
    "league": "python benchmarks/league reported --ways 10,30,100",
    "league-unlabelled": "python benchmarks/league unlabelled --ways default,bare,source,quick,mix",
    "teachers": "python benchmarks/league/teachers.py growth times memory office",
    "teachers-dense": "python benchmarks/league/teachers.py dense",
    "league-teachers": "python benchmarks/league reported --teachers",
    "league-sheets": "python benchmarks/league reported --sheets",
    "transfer-lenet": "python -m benchmarks.papers.transfer lenet",
    "transfer-svhnet": "python -m benchmarks.papers.transfer svhnet",
    "study-digits": "acclimate study digits",
    "paper-digits": "acclimate study digits --profile paper --config benchmarks/papers/figure2.toml",
    "paper-transfer": 'acclimate study transfer --profile paper --seeds 3 --cells "svhnet/*"',
    "study-noise": "acclimate study noise",
    "solvers": 'acclimate study unsupervised --cells "svhn to mnist/*" --cells "rendered to noisy rendered/*"',
    "solvers-noisy": "acclimate study unsupervised --config benchmarks/papers/noisy.toml",
    "solvers-longer": "acclimate study unsupervised --config benchmarks/papers/solvers.toml"
    ' --cells "*to mnist/dirt-t/*" --cells "*noisy svhn/self-ensembling/*"',
    "study-transfer": 'acclimate study transfer --seeds 3 --cells "svhnet/*"',
    "study-lenet": 'acclimate study transfer --seeds 3 --cells "lenet/*"',
    "study-sizes": "acclimate study transfer --config benchmarks/papers/sizes.toml",
    "wide-high": 'acclimate study noise --config benchmarks/papers/wide.toml --cells "*high/*:0.3*/*:0.3*"',
    "longer": 'acclimate study noise --config benchmarks/papers/longer.toml --cells "*high/*:0.3*/*:0.3*"',
}
# Each run's picture in the docs, and where the run leaves it.
PICTURES = {
    "teachers": ("teacher.png", "docs/teacher.png"),
    "study-transfer": ("ranks.png", "runs/study/figures/ranks.png"),
    "study-sizes": ("sizes.png", "runs/study/figures/sizes.png"),
    "study-digits": ("transfer-matrix.png", "runs/study/figures/transfer-matrix.png"),
    "study-noise": ("noise.png", "runs/study/figures/low-to-high.png"),
}
BULKY = ("curve", "points")  # of a study's records; only its own report draws them


def checkout(name):
    """The folder of a run, and its commit."""
    folder = ROOT / "runs" / "published" / name
    if not folder.exists():
        subprocess.run(["git", "clone", "--quiet", ROOT, folder], check=True)
    return folder, commit_of(folder)


def commit_of(folder):
    return subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], cwd=folder, text=True).strip()


def write_record(name, command, commit, rows, **more):
    head = {"command": command, "commit": commit, "machine": Runtime.choose().describe(), **more}
    write_text(RECORDS / f"{name}.jsonl", "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in [head, *rows]))


def measure(name, *flags):
    command = f"{COMMANDS[name]} {shlex.join(flags)}".strip()
    folder, commit = checkout(name)
    program, *words = shlex.split(command)
    study = program == "acclimate"
    data = Path(os.environ["ACCLIMATE_DATA"]).resolve()
    path = os.pathsep.join(filter(None, [str(folder / "src"), os.environ.get("PYTHONPATH")]))
    output = subprocess.check_output(
        [sys.executable, *(["-m", program, *words, "--out", "runs/study"] if study else words)],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": path, "ACCLIMATE_DATA": str(data)},
        text=True,
    )
    head = {}
    rows = list(tables_in(output.splitlines()))
    if study:
        lines = [line for file in sorted(folder.glob("runs/study/*.jsonl")) for line in file.read_text().splitlines()]
        rows = [{key: value for key, value in json.loads(line).items() if key not in BULKY} for line in lines]
        head["study"] = json.loads((folder / "runs/study/study.json").read_text())
        for domain in head["study"].get("domains", {}).values():
            domain["samples"] = ""
    write_record(name, command, commit, rows, **head)
    if name in PICTURES:
        shutil.copy(folder / PICTURES[name][1], ROOT / "docs" / PICTURES[name][0])


if __name__ == "__main__":
    if not sys.argv[1:] or sys.argv[1] not in COMMANDS:
        sys.exit(f"Name one of: {', '.join(COMMANDS)}.")
    measure(*sys.argv[1:])
