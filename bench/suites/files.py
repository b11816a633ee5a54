"""Small files and a large upload."""

import tempfile
from collections.abc import Iterator
from functools import partial

from contenders import TEXT, Client, Field, timers
from measure import Row, elapsed_ms, medians


def upload_ms(client: Client, path: str) -> float:
    elapsed = elapsed_ms(lambda: client.upload(path, mib=100))
    client.check_and_remove(path, mib=100)
    return elapsed


def run(field: Field) -> Iterator[Row]:
    # The peers write to this machine's own files.
    with field.sandboxes() as clients, tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/file"
        writes = timers(clients, lambda client: client.call("/write_file", path=path, content=TEXT))
        yield Row("Write 4 KB", "ms", medians(writes))

        reads = timers(clients, lambda client: client.expect("/read_file", {"content": TEXT}, path=path))
        yield Row("Read 4 KB", "ms", medians(reads))

        uploads = {name: partial(upload_ms, client, path) for name, client in clients.items()}
        yield Row("Upload 100 MiB", "ms", medians(uploads))
