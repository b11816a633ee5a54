"""Runs the `sandgate` executable on a Postgres database of its own, for the SDK tests and the benchmarks.

The server comes from `tools/with-postgres`. Only the standard library and `psql` are needed.
"""

import json
import os
import secrets
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlsplit

PATIENCE_S = 60


@dataclass
class Gateway:
    url: str
    executable: Path
    process: subprocess.Popen[bytes]
    data_dir: Path
    database_url: str
    key: str = ""
    """Sent with each call, once a test has turned keys on."""

    def api(self, method: str, path: str, body: object = None) -> Any:
        """Calls a `/v1` route, raising on any status but success."""
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", "X-Key": self.key}
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        with urllib.request.urlopen(request, timeout=300) as response:
            return json.loads(response.read() or "null")

    def sql(self, query: str, **variables: str) -> list[dict[str, Any]]:
        """The rows of a query, in which `:'name'` stands for a variable."""
        rows = psql(self.database_url, f"SELECT coalesce(json_agg(r), '[]') FROM ({query}) r", **variables)
        return list(json.loads(rows))

    def calls(self, sandbox_id: str) -> list[dict[str, Any]]:
        """The records of a stopped sandbox's calls, once the batch that holds its stop has been written."""
        deadline = time.monotonic() + PATIENCE_S
        while True:
            rows = self.sql("SELECT * FROM operations WHERE sandbox_id = :'id' ORDER BY at", id=sandbox_id)
            if any(row["operation"] == "stop" for row in rows) or time.monotonic() > deadline:
                return rows
            time.sleep(0.1)

    def stop_sandboxes(self) -> None:
        """Sandboxes outlive the gateway, so whoever ends it for good must end them first."""
        # A pool's would only be replaced, and end themselves once the gateway has gone.
        unended = "SELECT id FROM sandboxes WHERE check_at IS NOT NULL AND owner IS DISTINCT FROM '(pool)'"
        for sandbox in self.sql(unended):
            self.api("DELETE", f"/v1/sandboxes/{sandbox['id']}")


@contextmanager
def serve(executable: Path, config: str = "", address: str = "", log: IO[str] | None = None) -> Iterator[Gateway]:
    """A gateway that is ready, configured by the TOML text `config`. It logs to `log`, or else to our stderr."""
    with tempfile.TemporaryDirectory(prefix="sandgate-") as folder, database() as database_url:
        data_dir, config_file = Path(folder, "data"), Path(folder, "sandgate.toml")
        address = address or f"127.0.0.1:{free_port()}"
        config_file.write_text(config)
        flags = {"listen": address, "data-dir": data_dir, "database-url": database_url, "config": config_file}
        argv = [str(executable), "serve", *(f"--{flag}={value}" for flag, value in flags.items())]
        env = {"RUST_LOG": "warn", "SANDGATE_TOKEN_SECRET": secrets.token_hex(16), **os.environ}
        with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=log, env=env) as process:
            try:
                await_url(f"http://{address}/ready", process)
                gateway = Gateway(f"http://{address}", executable, process, data_dir, database_url)
                try:
                    yield gateway
                finally:
                    gateway.stop_sandboxes()
            finally:
                process.terminate()


@contextmanager
def database() -> Iterator[str]:
    server = os.environ.get("SANDGATE_TEST_POSTGRES")
    if not server:
        raise RuntimeError("SANDGATE_TEST_POSTGRES is not set: run this through tools/with-postgres")
    name = f"sandgate_{secrets.token_hex(6)}"
    psql(server, f"CREATE DATABASE {name}")
    try:
        yield urlsplit(server)._replace(path=name).geturl()
    finally:
        psql(server, f"DROP DATABASE {name} WITH (FORCE)")


def psql(url: str, statement: str, **variables: str) -> str:
    settings = [f"--set={name}={value}" for name, value in {"ON_ERROR_STOP": "1", **variables}.items()]
    return subprocess.check_output(["psql", "-XAtq", *settings, url], input=statement, text=True)


def self_signed(folder: Path, *names: str) -> tuple[Path, Path]:
    """Makes a certificate and its key. Each name is written as `IP:...` or `DNS:...`."""
    certificate, key = folder / "tls.crt", folder / "tls.key"
    argv = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-noenc", "-subj", "/CN=sandgate"]
    argv += ["-addext", f"subjectAltName={','.join(names)}", "-addext", "basicConstraints=CA:false"]
    subprocess.run([*argv, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    return certificate, key


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def await_url(url: str, server: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while server.poll() is None and time.monotonic() < deadline:
        try:
            urllib.request.urlopen(url, timeout=5).close()
        except OSError:
            time.sleep(0.05)
        else:
            return
    raise RuntimeError(f"{url} did not come up; the server's exit status is {server.returncode}")
