"""The commands that run many others."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import acclimate
from acclimate.cli import options as o
from acclimate.cli import processes
from acclimate.cli.display import Result


def demo(
    run: o.Run,
    out: Annotated[Path, Option(metavar="DIR", help="Folder for the files and picture.")] = Path("acclimate-demo"),
    steps: o.Steps = None,
) -> Result:
    """Train on printed digits, then adapt to handwriting and to noise from 60 labels. Needs no data."""
    return acclimate.run_demo(out, **o.given(steps=steps), **run.keywords())


def study(
    name: Annotated[str, Argument(metavar="digits|noise|unsupervised|transfer", help="Which study to run.")],
    out: Annotated[Path, Option(metavar="DIR", help="Folder for the records, figures and report.")],
    run: o.Run,
    profile: Annotated[str, Option(help="quick (a smoke test), cpu, or paper (needs a GPU).")] = "cpu",
    seeds: Annotated[int, Option(min=1, help="Repeat with this many seeds.")] = 1,
    config: Annotated[Path | None, Option(metavar="FILE.toml", help="Your own domains, net or steps.")] = None,
    cells: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Run only the cells that match. May be repeated.")
    ] = None,
    devices: o.Devices = 1,
) -> Result | None:
    """Reproduce a study and write its report. Run it again to continue after an interruption."""
    processes.launch(devices)
    flags = o.given(cells=cells) | run.keywords()
    result = acclimate.study(name, out, profile=profile, seeds=seeds, config=config, **flags)
    return result if processes.leads() else None
