"""The routes of every dialect, on the local backend and on E2B, whose stand-in is the other gateway."""

from collections.abc import Iterator

import sweep
from contenders import Field, in_front_of, keyed_gateway
from measure import Row


def run(field: Field) -> Iterator[Row]:
    with keyed_gateway(field.gateway.executable, "images.base = 'host'") as local:
        yield from sweep.run(local, "host")
        with in_front_of(local, local.url, "images.base = 'template:host'") as gateway:
            yield from sweep.run(gateway, "template:host")
