"""The league: `adapt` against the short scripts that a user would write instead. Needs $ACCLIMATE_DATA, git and timm.

    OMP_NUM_THREADS=1 python benchmarks/league [HALF] [--teachers | --sheets] [--ways WAY,...] [--sites PATTERN]

Prints the tables in docs/results-auto.md. Results are kept in acclimate's cache, so a stopped run continues, and
further processes with the same command share the work. Tune on `development`, and score `reported` and
`unlabelled` once.
"""

import argparse
import io
import os
import subprocess
import sys
import tarfile
from fnmatch import fnmatch
from pathlib import Path

from playing import FOLDER, TEACHER_WAYS, WAYS, code_digest, play, play_sheets
from sites import PAIRS, every_site
from standings import print_sheet_table, print_tables, print_teacher_tables

from acclimate import cli

RELEASE = "b0ef5f6"
RELEASE_WAYS = ("default", "bare", "source")


def play_release(given, ways):
    """The last release's `adapt`, without labels, in a process of its own. Returns the digest of its code."""
    folder = FOLDER / RELEASE
    if not folder.exists():
        archive = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=Path(__file__).parents[2])
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
    if ways := [way for way in ways if way in RELEASE_WAYS]:
        command = [sys.executable, sys.argv[0], given.half, "--sites", given.sites, "--ways", ",".join(ways)]
        subprocess.run([*command, "--only-adapt"], env=os.environ | {"PYTHONPATH": str(folder / "src")}, check=True)
    return code_digest(folder / "src" / "acclimate")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("half", nargs="?", choices=PAIRS, default="development")
    parser.add_argument("--sites", default="*", help='A pattern, such as "resnet*sketch*".')
    parser.add_argument("--ways", help="Some of the ways in playing.py, with commas between them.")
    parser.add_argument("--teachers", action="store_true", help="Play the ways with a teacher.")
    parser.add_argument("--sheets", action="store_true", help="Train and measure from one sheet.")
    parser.add_argument("--only-adapt", action="store_true", help="Run no script, and print no table.")
    given = parser.parse_args()
    sites = [site for site in every_site() if site.half == given.half and fnmatch(str(site), given.sites)]
    ways = given.ways.split(",") if given.ways else list(TEACHER_WAYS if given.teachers else WAYS)

    cli._keep_freed_memory()
    if given.only_adapt:
        play(sites, ways, theirs=False)
        return
    if given.sheets:
        play_sheets(sites)
        print_sheet_table(sites, code_digest())
        return
    if given.teachers:
        play(sites, ways)
        print_teacher_tables(sites, ways, code_digest())
        return
    release = play_release(given, ways)  # first, as it cannot read the models that later code would save
    play(sites, ways)
    print_tables(sites, ways, code_digest(), release, RELEASE)


if __name__ == "__main__":
    main()
