"""500 jobs of ROCK's Python SDK at once, over 100 images. The time is mostly the SDK's own."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from contenders import Field
from image_archive import with_libraries
from images import import_image
from measure import Row, elapsed_ms

JOBS, IMAGES = 500, 100
PROGRAM = Path(__file__).parents[1] / "programs/sdk_jobs.py"


def run(field: Field) -> Iterator[Row]:
    gateway, programs = field.gateway, with_libraries(["/bin/sh", "/bin/bash", "/bin/cat"])
    images = [f"job-{index}:1" for index in range(IMAGES)]
    with tempfile.NamedTemporaryFile() as name_file:
        for image in images:
            Path(name_file.name).write_text(image)
            import_image(gateway, image, programs | {name_file.name}, [f"NAME_FILE={name_file.name}"])

    argv = [os.environ["ROCK_PYTHON"], str(PROGRAM), gateway.url, gateway.key, str(JOBS), *images]
    elapsed = elapsed_ms(lambda: subprocess.run(argv, check=True, stdout=subprocess.DEVNULL))
    yield Row(f"{JOBS} SDK jobs at once over {IMAGES} images, with no error", "s", {"sandgate": elapsed / 1000})
