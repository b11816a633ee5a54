"""Runs CPython's tests of the named modules, and prints how each test ended."""

import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

for module in sys.argv[1:]:
    report = Path(f"{module}.xml").absolute()
    run = subprocess.run([sys.executable, "-m", "test", f"--junit-xml={report}", f"test_{module}"], capture_output=True)
    cases = [case for case in ElementTree.parse(report).iter("testcase") if case.get("name")]
    if not cases:
        sys.exit(f"test_{module} ran nothing: {run.stdout.decode()}")
    for case in cases:
        endings = [part for part in case if part.tag in ("error", "failure", "skipped")]
        reasons = [f"{part.tag} {part.get('type') or part.text}" for part in endings]
        # Some reasons name a file that has the process id in its name.
        print(case.get("name"), re.sub(r"@test_\d+", "@test", " ".join(reasons)) or "ok")
