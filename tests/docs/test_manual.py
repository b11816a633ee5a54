"""Runs the examples of the README and the manual. In the network namespace of `.ci/docs`, port 8080 is free."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from gateway import await_url
from image_archive import with_libraries, write_archive

REPOSITORY = Path(__file__).parents[2]
EXECUTABLE = Path(os.environ.get("SANDGATE_TEST_BIN", REPOSITORY / "target/debug/sandgate"))
PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
# What pages take for granted: a sandbox, and a few files.
GIVEN = """
ID=$(sandgate start host)
box=http://127.0.0.1:8080/v1/sandboxes/$ID
mkdir project && touch project/main.py model.bin
"""
CLEAN_UP = """
export SANDGATE_API_KEY=$(sandgate keys create clean-up --admin)
sleep 2
sandgate ls --json | jq -r '.[].id' | xargs -r sandgate stop
"""


def examples(page, *languages):
    blocks = re.findall(r"(?ms)^( *)```([^\n]*)\n(.*?)^\1```", page.read_text())
    return [(language, textwrap.dedent(code)) for _, language, code in blocks if language in languages]


def pages_with(*languages):
    return pytest.mark.parametrize("page", [page for page in PAGES if examples(page, *languages)], ids=lambda p: p.stem)


@pytest.fixture
def run(tmp_path):
    env = {"HOME": tmp_path, "PATH": f"{EXECUTABLE.parent}:{Path(sys.executable).parent}:{os.environ['PATH']}"}
    return lambda script: subprocess.Popen(
        ["bash", "-exo", "pipefail", "-c", script], env=env, cwd=tmp_path, stdout=subprocess.PIPE, text=True
    )


@pytest.fixture
def images(tmp_path):
    """`python.tar`, and a real registry that the gateway's `mirror.toml` puts in place of `registry.example.com`."""
    host, archive = "127.0.0.1:5000", tmp_path / "python.tar"
    write_archive(archive, "python:3.11", with_libraries(["/bin/sh"]), [])
    (tmp_path / "mirror.toml").write_text(f'images."registry.example.com/*" = "{host}/*"')
    (tmp_path / "registry.yaml").write_text(f"version: 0.1\nstorage: inmemory\nhttp: {{addr: '{host}'}}")
    with subprocess.Popen(["docker-registry", "serve", tmp_path / "registry.yaml"]) as registry:
        try:
            await_url(f"http://{host}/v2/", registry)
            push = ["skopeo", "--insecure-policy", "copy", "--dest-tls-verify=false"]
            subprocess.run([*push, f"docker-archive:{archive}", f"docker://{host}/tasks/django:4711"], check=True)
            yield "--config mirror.toml"
        finally:
            registry.terminate()


@pages_with("sh", "python")
def test_a_pages_examples_run_in_order(page, run, request):
    flags = request.getfixturevalue("images") if page.stem == "images" else ""
    steps = [
        code if kind == "sh" else f"python - <<'END'\n{code}END\n" for kind, code in examples(page, "sh", "python")
    ]
    with run(f"exec sandgate serve {flags}") as gateway:
        try:
            await_url("http://127.0.0.1:8080/ready", gateway)
            script = run(GIVEN + "".join(steps))
            output = script.communicate()[0]
            assert script.returncode == 0, output
            assert '"retryable"' not in output
        finally:
            run(CLEAN_UP).communicate()
            gateway.terminate()


@pages_with("toml")
def test_a_pages_configuration_is_valid(page, run, tmp_path):
    def verdict(text):
        (tmp_path / "example.toml").write_text(text)
        return run("REGISTRY_PASSWORD=x sandgate doctor --config example.toml --database-url none").communicate()[0]

    (tmp_path / ".docker").mkdir()
    (tmp_path / ".docker/config.json").write_text("{}")
    blocks = [code for _, code in examples(page, "toml")]
    for block in blocks:
        # A later example may build on the page's first.
        verdicts = [verdict(block), verdict(blocks[0] + block)]
        assert any(verdict.startswith("ok    configuration") for verdict in verdicts), verdicts


@pytest.mark.parametrize("page", [*PAGES, REPOSITORY / "CONTRIBUTING.md"], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
