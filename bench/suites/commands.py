"""Commands and sessions. The peers' session times are mostly fixed sleeps, so `execute` is the fair comparison."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from contenders import Client, Field, timers
from measure import Row, elapsed_ms, medians

CLIENTS = 16


def echo_in_session(client: Client) -> None:
    client.expect("/run_in_session", {"exit_code": 0}, action_type="bash", session="default", command="echo hi")


def create_session_ms(client: Client) -> float:
    session = {"session": "timed", "session_type": "bash"}
    elapsed = elapsed_ms(lambda: client.call("/create_session", **session))
    client.call("/close_session", **session)
    return elapsed


def executes_per_second(client: Client) -> float:
    began = time.monotonic()

    def work(own: Client) -> int:
        count = 0
        while time.monotonic() < began + 1:
            own.echo()
            count += 1
        return count

    with ThreadPoolExecutor(CLIENTS) as pool:
        return sum(pool.map(work, [client.another() for _ in range(CLIENTS)])) / (time.monotonic() - began)


def run(field: Field) -> Iterator[Row]:
    with field.sandboxes() as clients:
        yield Row("`execute` of `echo hi`", "ms", medians(timers(clients, Client.echo)))

        for client in clients.values():
            client.call("/create_session", session="default", session_type="bash")
        yield Row("`run_in_session` of `echo hi`", "ms", medians(timers(clients, echo_in_session)))

        creates = {name: partial(create_session_ms, client) for name, client in clients.items()}
        yield Row("`create_session`", "ms", medians(creates))

        loads = {name: partial(executes_per_second, client) for name, client in clients.items()}
        yield Row(f"`execute`, {CLIENTS} clients", "a second", medians(loads), more_is_better=True)
