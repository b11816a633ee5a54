"""Each of ROCK's clients has some way to send a key."""

import pytest
from rock.sdk.envhub.client import EnvHubClient, EnvHubError
from rock.sdk.envhub.schema import EnvHubClientConfig
from rock.sdk.sandbox.client import Sandbox
from rock.sdk.sandbox.config import SandboxConfig

from gateway import serve

pytestmark = [pytest.mark.anyio, pytest.mark.local]
KEY = "a-key-for-these-tests-alone"


@pytest.fixture
def url(gateway, monkeypatch):
    monkeypatch.setenv("SANDGATE_ADMIN_KEY", KEY)
    with serve(gateway.executable) as guarded:
        yield guarded.url


async def test_a_sandbox_takes_it_in_a_header(url, image):
    with pytest.raises(Exception, match="401"):
        await Sandbox(SandboxConfig(base_url=url, image=image)).start()

    sandbox = Sandbox(SandboxConfig(base_url=f"{url}/", image=image, extra_headers={"X-Key": KEY}))
    await sandbox.start()
    try:
        assert (await sandbox.upload_by_path(__file__, "/tmp/uploaded")).success
        assert (await sandbox.arun("ls /tmp/uploaded")).output == "/tmp/uploaded"
    finally:
        await sandbox.stop()


async def test_envhub_takes_it_as_the_password_in_its_url(url):
    with pytest.raises(EnvHubError, match="401"):
        await EnvHubClient(EnvHubClientConfig(base_url=url)).list_envs()

    hub = EnvHubClient(EnvHubClientConfig(base_url=url.replace("//", f"//key:{KEY}@")))
    assert [env.env_name for env in await hub.list_envs()] == ["EnvhubDefaultDockerImage"]
