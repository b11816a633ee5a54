"""Puts an image together from this machine's files, for tests."""

import hashlib
import io
import json
import platform
import re
import subprocess
import tarfile
import tempfile
from collections.abc import Iterable
from pathlib import Path


def with_libraries(paths: Iterable[str | Path]) -> set[str]:
    files = {str(path) for path in paths if Path(path).is_file()}
    linked = [path for path in files if "/bin/" in path or path.endswith(".so")]
    listing = subprocess.run(["ldd", *linked], capture_output=True, text=True).stdout
    return files | {str(Path(path).absolute()) for path in re.findall(r"\s(/\S+) \(0x", listing) if "/../" not in path}


def write_archive(archive: Path, reference: str, files: set[str], env: list[str]) -> None:
    """Writes the archive that `docker save` would."""
    with tempfile.TemporaryDirectory() as folder:
        layer = Path(folder, "layer.tar")
        with tarfile.open(layer, "w", dereference=True) as tar:
            for path in sorted(files):
                tar.add(path)
        with layer.open("rb") as content:
            digest = hashlib.file_digest(content, "sha256").hexdigest()
        documents = {
            "manifest.json": [{"Config": "config.json", "RepoTags": [reference], "Layers": [layer.name]}],
            "config.json": {
                "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
                "os": "linux",
                "config": {"Env": env},
                "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
            },
        }
        with tarfile.open(archive, "w") as tar:
            tar.add(layer, layer.name)
            for name, document in documents.items():
                member, text = tarfile.TarInfo(name), json.dumps(document).encode()
                member.size = len(text)
                tar.addfile(member, io.BytesIO(text))
