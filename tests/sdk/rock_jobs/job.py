"""A user's job, in the calls that every release of ROCK's Python SDK has. Its last line of output is what it saw."""

import asyncio
import json
import sys
from pathlib import Path

from rock.actions import Command, CreateBashSessionRequest, ReadFileRequest, WriteFileRequest
from rock.sdk.sandbox.client import Sandbox
from rock.sdk.sandbox.config import SandboxConfig


async def job(url, image, experiment):
    config = SandboxConfig(base_url=url, image=image, cpus=0.5, memory="512m", user_id="lab", experiment_id=experiment)
    sandbox = Sandbox(config)
    await sandbox.start()
    alive = await sandbox.is_alive()

    for source in Path(__file__).with_name("project").glob("*.py"):
        uploaded = await sandbox.upload_by_path(source, f"/work/{source.name}")
        assert uploaded.success, uploaded.message
    await sandbox.write_file(WriteFileRequest(path="/work/limit.txt", content="100"))
    listing = await sandbox.execute(Command(command=["ls", "/work"]))

    await sandbox.create_session(CreateBashSessionRequest(session="job"))
    await sandbox.arun("cd /work", session="job")
    tests = await sandbox.arun("python3 -m unittest", session="job")
    nohup = await sandbox.arun("python3 primes.py $(cat limit.txt)", session="job", mode="nohup", wait_interval=5)
    result = await sandbox.read_file(ReadFileRequest(path="/work/result.txt"))

    await sandbox.stop()
    return {
        "id": sandbox.sandbox_id,
        "alive": alive.is_alive,
        "listing": [listing.exit_code, listing.stdout],
        "tests": [tests.exit_code, tests.output],
        "nohup": [nohup.exit_code, nohup.output],
        "result": result.content,
    }


print(json.dumps(asyncio.run(job(*sys.argv[1:]))))
