"""Runs the suites and prints one table. Started by `bench/run`.

To add a suite, put a file in `suites/` with a function `run(field: Field) -> Iterator[Row]`.
"""

import argparse
import importlib
from pathlib import Path

from contenders import Field, keyed_gateway
from measure import HEADER

# The comparisons come first, so that `memory` looks at servers that have all done the same work.
COMPARISONS = ["commands", "files", "start", "memory"]
SUITES = COMPARISONS + sorted(
    {path.stem for path in Path(__file__).with_name("suites").glob("[!_]*.py")} - {*COMPARISONS}
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run")
    parser.add_argument("executable", type=Path)
    parser.add_argument("suites", nargs="*", default=SUITES, help=f"any of: {', '.join(SUITES)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite named {', '.join(unknown)}; there are: {', '.join(SUITES)}")

    with keyed_gateway(arguments.executable.resolve()) as gateway:
        field = Field(gateway)
        print(HEADER)
        for suite in arguments.suites:
            for row in importlib.import_module(f"suites.{suite}").run(field):
                print(row, flush=True)


if __name__ == "__main__":
    main()
