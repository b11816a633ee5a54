"""The SDK over TLS. It runs in a process of its own, since it reads its certificates once."""

import os
import subprocess
import sys

from gateway import free_port, self_signed

KEY = "a-key-for-this-test-only"
PROGRAM = """
import sys

import httpx
from e2b import Sandbox

# The gateway names ports under the name by which it was called.
with Sandbox.create(headers={"Host": f"sandgate.localhost:{sys.argv[1]}"}) as sandbox:
    sandbox.files.write("page", "served")
    server = sandbox.commands.run("python3 -um http.server 3000", background=True)
    next(iter(server))
    # What a request to the sandbox's host name becomes once DNS has led it to the gateway.
    url = httpx.URL(f"https://{sandbox.get_host(3000)}/page")
    headers = {"Host": url.netloc.decode(), "E2b-Traffic-Access-Token": sandbox.traffic_access_token}
    with httpx.Client(headers=headers) as client:
        print(client.get(url.copy_with(host="127.0.0.1"), extensions={"sni_hostname": url.host}).text)
"""


def test_a_sandbox_and_its_port_are_reached_over_tls(gateway, tmp_path):
    port = free_port()
    certificate, key = self_signed(tmp_path, "IP:127.0.0.1", "DNS:*.sandgate.localhost")
    flags = {
        "listen": f"127.0.0.1:{port}",
        "data-dir": gateway.data_dir,
        "database-url": gateway.database_url,
        "config": gateway.data_dir.with_name("sandgate.toml"),
        "tls-cert": certificate,
        "tls-key": key,
        "admin-key": KEY,
    }
    argv = [gateway.executable, "serve", *(f"--{flag}={value}" for flag, value in flags.items())]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as replica:
        try:
            url = replica.stdout.readline().split()[-1]
            env = os.environ | {"E2B_API_URL": url, "E2B_SANDBOX_URL": url, "E2B_API_KEY": KEY}
            env["SSL_CERT_FILE"] = str(certificate)
            program = [sys.executable, "-c", PROGRAM, str(port)]
            assert subprocess.check_output(program, env=env, text=True) == "served\n"
            subprocess.run([gateway.executable, "ls", "--url", url, "--api-key", KEY], env=env, check=True)
        finally:
            replica.terminate()
