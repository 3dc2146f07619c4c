"""Residual transfer against shared weights on LeNet, from SVHN to MNIST. Needs Linux and $ACCLIMATE_DATA.

Prints the table in docs/papers.md. Each of three seeds trains its own base.
"""

import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

from main_job import run

from acclimate.methods.defaults import TWO_STREAM_RATE, TWO_STREAM_STEPS

ADAPT = "adapt base mnist:train --method dann-logits --source svhn:train --backbone joint --out-model new --out adapter"
CASES = {
    "Shared weights, with their defaults": "",
    "Shared weights, at transfer's length and rate": "--config long.toml",
    "`--kind transfer`, with its defaults": "--kind transfer",
}


def main():
    scores, ranks = defaultdict(list), defaultdict(list)
    for seed in range(3):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "long.toml").write_text(f"steps = {TWO_STREAM_STEPS}\nbackbone_rate = {TWO_STREAM_RATE}")
            run(f"train svhn:train --net lenet --seed {seed} --out base", folder)
            scores["Source only"].append(100 * run("eval base mnist:test", folder)[0]["accuracy"])
            for title, flags in CASES.items():
                result = run(f"{ADAPT} {flags} --seed {seed}", folder)[0]
                scores[title].append(100 * run("eval new mnist:test --adapter adapter", folder)[0]["accuracy"])
                ranks[title] += [str(sum(map(sum, result["ranks"].values())))] if result.get("ranks") else []
    print("| Case | Accuracy | Its seeds | Ranks left of 192 |\n" + "|---" * 4 + "|")
    for title, values in scores.items():
        mean, each = statistics.mean(values), ", ".join(f"{value:.1f}" for value in values)
        print(f"| {title} | {mean:.1f} ± {statistics.stdev(values):.1f} | {each} | {', '.join(ranks[title])} |")


if __name__ == "__main__":
    main()
