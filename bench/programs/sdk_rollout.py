"""One rollout with ROCK's Python SDK, from its start to its stop. Prints the seconds that it took.

sdk_rollout.py URL KEY
"""

import asyncio
import sys
import tempfile
import time
from pathlib import Path

from rock.actions import CreateBashSessionRequest, ReadFileRequest
from rock.sdk.sandbox.client import Sandbox
from rock.sdk.sandbox.config import SandboxConfig

FILES, STEPS = 50, 20


async def rollout(url: str, key: str, project: Path, work: str) -> None:
    sandbox = Sandbox(SandboxConfig(base_url=url, image="host", extra_headers={"X-Key": key}))
    await sandbox.start()
    await sandbox.fs.upload_dir(project, work)
    await sandbox.create_session(CreateBashSessionRequest(session="agent"))
    for step in range(STEPS):
        await sandbox.arun(f"cat {work}/{step} >> {work}/answer", session="agent")
    graded = await sandbox.arun(f"wc -l {work}/answer", session="agent", mode="nohup")
    answer = await sandbox.read_file(ReadFileRequest(path=f"{work}/answer"))
    await sandbox.stop()
    if graded.output.split()[0] != str(STEPS) or len(answer.content.splitlines()) != STEPS:
        raise RuntimeError(f"the rollout got {graded} and {answer}")


# ROCK's sandbox has this machine's own files.
with tempfile.TemporaryDirectory() as project, tempfile.TemporaryDirectory() as work:
    for index in range(FILES):
        Path(project, str(index)).write_text(f"{index}\n")
    began = time.perf_counter()
    asyncio.run(rollout(sys.argv[1], sys.argv[2], Path(project), work))
    print(time.perf_counter() - began)
