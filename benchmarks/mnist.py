"""From SVHN to MNIST without labels, with the defaults. Each seed trains its own base. Needs Linux and $ACCLIMATE_DATA.

Prints the table in docs/results.md. Give seeds to run only those.
"""

import sys
import tempfile

from main_job import run


def main(seeds):
    print("| Seed | Unadapted | `adabn` | `auto` | Verdict | Seconds |\n" + "|---" * 6 + "|")
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            run(f"train svhn:train --seed {seed} --out base", folder)
            for method in ("adabn", "auto"):
                line = f"adapt base mnist:train --unlabelled --method {method} --seed {seed} --out by-{method}"
                result, seconds, _ = run(line, folder)
            scores = " | ".join(
                f"{100 * run(f'eval base mnist:test {flag}', folder)[0]['accuracy']:.1f}"
                for flag in ("", "--adapter by-adabn", "--adapter by-auto")
            )
            print(f"| {seed} | {scores} | `{result['verdict']}` | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or range(3))
