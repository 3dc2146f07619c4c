"""The command line. Commands parse, call the library and print; torch is imported only once one runs."""

import sys

from acclimate.cli.commands import app
from acclimate.errors import InputError, TrainingError


def main() -> None:
    try:
        app(prog_name="acclimate")
    except (InputError, TrainingError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, TrainingError) else 2)
