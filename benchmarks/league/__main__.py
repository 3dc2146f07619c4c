"""The league: `adapt` against the short scripts that a user would write instead. Needs $ACCLIMATE_DATA and timm.

    OMP_NUM_THREADS=1 python benchmarks/league [HALF] [--teachers | --sheets] [--ways WAY,...] [--sites PATTERN]

Prints the tables in docs/results-auto.md. Results are kept in acclimate's cache, so a stopped run continues, and
further processes with the same command share the work. Tune on `development`, and score `reported` and
`unlabelled` once.
"""

import argparse
from fnmatch import fnmatch

from playing import TEACHER_WAYS, WAYS, code_digest, play, play_sheets
from sites import PAIRS, every_site
from standings import print_sheet_table, print_tables, print_teacher_tables

from acclimate import cli


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("half", nargs="?", choices=PAIRS, default="development")
    parser.add_argument("--sites", default="*", help='A pattern, such as "resnet*sketch*".')
    parser.add_argument("--ways", help="Some of the ways in playing.py, with commas between them.")
    parser.add_argument("--teachers", action="store_true", help="Play the ways with a teacher.")
    parser.add_argument("--sheets", action="store_true", help="Train and measure from one sheet.")
    given = parser.parse_args()
    sites = [site for site in every_site() if site.half == given.half and fnmatch(str(site), given.sites)]
    ways = given.ways.split(",") if given.ways else list(TEACHER_WAYS if given.teachers else WAYS)

    cli._keep_freed_memory()
    if given.sheets:
        play_sheets(sites)
        print_sheet_table(sites, code_digest())
        return
    play(sites, ways)
    (print_teacher_tables if given.teachers else print_tables)(sites, ways, code_digest())


if __name__ == "__main__":
    main()
