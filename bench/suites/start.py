"""From asking for a sandbox to the reply of its first command. ROCK's "container" here is a bare process."""

import time
from collections.abc import Iterator
from functools import partial

from contenders import Client, Field
from measure import Row, medians


def first_command_ms(client: Client) -> float:
    began = time.perf_counter()
    with client.sandbox() as sandbox:
        sandbox.echo()
        return (time.perf_counter() - began) * 1000


def run(field: Field) -> Iterator[Row]:
    starts = {"sandgate": partial(first_command_ms, field.sandgate), "ROCK": partial(first_command_ms, field.rock)}
    yield Row("Start to first command", "ms", medians(starts))
