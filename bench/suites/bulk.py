"""Commands while a 1 GiB upload goes to another sandbox, or to their own."""

import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from contenders import Client, Field, timers
from measure import Row, elapsed_ms, medians

ROUNDS = 3


def times_during_upload(commanded: Client, receiver: Client) -> Iterator[float]:
    with ThreadPoolExecutor(1) as pool:
        upload = pool.submit(receiver.another().upload, "/tmp/large", mib=1024)
        while not upload.done():
            yield elapsed_ms(commanded.echo)
        upload.result()
    receiver.check_and_remove("/tmp/large", mib=1024)


def run(field: Field) -> Iterator[Row]:
    with field.sandgate.sandbox() as commanded, field.sandgate.another().sandbox() as other:
        for place, receiver in {"another sandbox": other, "its own sandbox": commanded}.items():
            usual = medians(timers({"alone": commanded}, Client.echo), seconds=1)
            during = statistics.median(ms for _ in range(ROUNDS) for ms in times_during_upload(commanded, receiver))
            yield Row(f"`execute` during a 1 GiB upload to {place}", "ms", {"sandgate": during} | usual)
