"""Jobs of ROCK's Python SDK that all hold their sandboxes at the same moment. Any error ends the program.

sdk_jobs.py URL KEY COUNT IMAGE...
"""

import asyncio
import resource
import sys

from rock.actions import Command, CreateBashSessionRequest, ReadFileRequest, WriteFileRequest
from rock.sdk.sandbox.client import Sandbox
from rock.sdk.sandbox.config import SandboxConfig


async def job(url: str, key: str, image: str, all_started: asyncio.Barrier) -> None:
    sandbox = Sandbox(SandboxConfig(base_url=url, image=image, extra_headers={"X-Key": key}, startup_timeout=600))
    await sandbox.start()
    await all_started.wait()
    await sandbox.write_file(WriteFileRequest(path="/work/in", content=sandbox.sandbox_id))
    await sandbox.create_session(CreateBashSessionRequest(session="job"))
    await sandbox.arun("cat /work/in > /work/out", session="job")
    copied = await sandbox.read_file(ReadFileRequest(path="/work/out"))
    named = await sandbox.execute(Command(command=["sh", "-c", 'cat "$NAME_FILE"']))
    await sandbox.stop()
    if (copied.content, named.stdout) != (sandbox.sandbox_id, image):
        raise RuntimeError(f"a job on {image} got {copied} and {named}")


async def main(url: str, key: str, count: str, *images: str) -> None:
    all_started = asyncio.Barrier(int(count))
    await asyncio.gather(*(job(url, key, images[index % len(images)], all_started) for index in range(int(count))))


resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
asyncio.run(main(*sys.argv[1:]))
