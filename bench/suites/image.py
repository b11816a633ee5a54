"""An image of 1 GB in 50,000 files: its import beside `tar -x`, and its starts."""

import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from contenders import Field
from image_archive import with_libraries, write_archive
from measure import Row, elapsed_ms

IMAGE = "large:1"
FILES, FILE_SIZE = 50_000, 20_000


def run(field: Field) -> Iterator[Row]:
    gateway = field.gateway
    with tempfile.TemporaryDirectory(dir=gateway.data_dir.parent) as folder:
        make = f"mkdir data && head -c {FILES * FILE_SIZE} /dev/urandom | split -b {FILE_SIZE} -a 4 - data/"
        subprocess.run(make, shell=True, cwd=folder, check=True)
        files = with_libraries(["/bin/sh", "/bin/echo"]) | {f"{folder}/data"}
        write_archive(archive := Path(folder, "image.tar"), IMAGE, files, [])
        argv = [str(gateway.executable), "images", "import", str(archive), f"--data-dir={gateway.data_dir}"]
        unpack = "mkdir plain && tar -Oxf image.tar layer.tar | tar -C plain -x && sync -f plain"
        subprocess.run(["sync"], check=True)
        figures = {
            "sandgate": elapsed_ms(lambda: subprocess.run(argv, check=True, capture_output=True)),
            "`tar -x` and `sync`": elapsed_ms(lambda: subprocess.run(unpack, shell=True, cwd=folder, check=True)),
        }
        yield Row(f"Importing 1 GB in {FILES:,} files", "ms", figures)

        def use() -> None:
            with field.sandgate.sandbox(IMAGE) as sandbox:
                sandbox.echo()

        for which in "first", "second":
            yield Row(f"Its {which} start, command and stop", "ms", {"sandgate": elapsed_ms(use)})
