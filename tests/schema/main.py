"""Runs schemathesis, with our arguments, against a gateway of its own. Start it with `.ci/schema`."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from gateway import serve

HERE = Path(__file__).resolve().parent
EXECUTABLE = Path(os.environ.get("SANDGATE_TEST_BIN", HERE.parents[1] / "target/debug/sandgate"))
CONFIG = """
backends.local = { kind = "local", max_sandboxes = 4 }
sandboxes.startup_timeout_s = 5
"""

with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+", errors="replace") as log:
    with serve(EXECUTABLE, CONFIG, log=log) as gateway:
        program, settings = Path(sys.executable).with_name("schemathesis"), HERE / "schemathesis.toml"
        argv = [program, f"--config-file={settings}", "run", f"{gateway.url}/openapi.json", *sys.argv[1:]]
        env = {"SCHEMATHESIS_HOOKS": str(HERE / "hooks.py"), "SANDGATE_URL": gateway.url}
        status = subprocess.call(argv, env=os.environ | env, cwd=scratch)
    log.seek(0)
    faults = [line for line in log if "panicked at" in line or " ERROR " in line]
sys.exit("".join(faults) or status)
