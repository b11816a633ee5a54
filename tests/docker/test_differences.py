"""A sandbox differs from a Docker container in what the manual's table lists, and in nothing else.

A probe is a table in a file of `probes/`:

run       a bash script, run under `set -e`, that must exit 0 on both sides. Its two streams are compared as one.
files     names in `programs/`, which the script finds in its working directory
user      who runs it, if not the image's user
differs   for a row of the manual's table, patterns of lines. The lines that each pattern finds must differ, and
          all other lines must not. The empty pattern finds every line.
ours      all that the sandbox must print
"""

import difflib
import re
import shlex
import tomllib
from pathlib import Path

import pytest

HERE = Path(__file__).parent
PROBES = {
    f"{path.stem}.{name}": probe
    for path in sorted(HERE.glob("probes/*.toml"))
    for name, probe in tomllib.loads(path.read_text()).items()
}


def rows_of_the_manual():
    manual = (HERE.parents[1] / "docs/local.md").read_text()
    section = manual.partition("\n## Differences from Docker\n")[2].partition("\n#")[0]
    # The first two lines of a table are its head.
    return {cell.strip().replace("`", "") for cell in re.findall(r"(?m)^\|([^|]*)\|", section)[2:]}


def script_of(probe):
    lines = ["exec 2>&1"]
    if "files" in probe:
        lines.append("mkdir /tmp/probe; cd /tmp/probe")
    for name in probe.get("files", []):
        lines.append(f"printf %s {shlex.quote((HERE / 'programs' / name).read_text())} >{name}")
    return "\n".join([*lines, probe["run"]])


def test_the_manual_has_the_rows_that_the_probes_name_and_no_others():
    assert rows_of_the_manual() == {row for probe in PROBES.values() for row in probe.get("differs", {})}


@pytest.mark.parametrize("name", PROBES)
def test_probe(on_both, name):
    probe = PROBES[name]
    assert probe.keys() <= {"run", "files", "user", "differs", "ours"}
    argv = ["bash", "-eo", "pipefail", "-c", script_of(probe)]
    (their_code, their_text), (our_code, our_text) = on_both(argv, probe.get("user"))
    # Otherwise a probe that is broken on both sides would pass.
    if their_code != 0 or not their_text:
        pytest.fail(f"Under Docker the probe exits {their_code} and prints:\n{their_text}", pytrace=False)

    faults = [] if our_code == 0 else [f"In the sandbox the probe exits {our_code}."]
    if "ours" in probe and our_text.strip() != probe["ours"].strip():
        faults += ["The sandbox prints:", our_text.strip(), "It should print:", probe["ours"].strip()]

    theirs, ours = their_text.splitlines(), our_text.splitlines()
    for row, patterns in probe.get("differs", {}).items():
        for pattern in map(re.compile, patterns):
            if [*filter(pattern.search, theirs)] == [*filter(pattern.search, ours)]:
                faults.append(f"Lines with `{pattern.pattern}` no longer differ, as the row `{row}` says they do.")
            theirs, ours = ([line for line in lines if not pattern.search(line)] for lines in (theirs, ours))
    faults += difflib.unified_diff(theirs, ours, "Docker", "sandbox", n=0, lineterm="")
    if faults:
        pytest.fail("\n".join([f"$ {probe['run'].strip()}", *faults]), pytrace=False)
