"""Commands and terminals."""

import asyncio

import pytest
from e2b import (
    AuthenticationException,
    CommandExitException,
    InvalidArgumentException,
    NotFoundException,
    PtySize,
    TimeoutException,
)


def test_a_command_runs_as_user_in_its_home(sandbox):
    who = "echo $(id -un) $HOME $PWD $FROM_CREATE $OWN"
    assert sandbox.commands.run(who).stdout == "user /home/user /home/user 1\n"
    assert sandbox.commands.run(who, user="root", envs={"OWN": "2"}).stdout == "root /root /root 1 2\n"
    assert sandbox.commands.run("pwd", cwd="/tmp").stdout == "/tmp\n"
    assert sandbox.commands.run("pwd", cwd="~").stdout == "/home/user\n"


def test_a_failure_has_its_code_and_both_streams(sandbox):
    with pytest.raises(CommandExitException) as failure:
        sandbox.commands.run("echo out; echo err >&2; exit 3")
    assert (failure.value.exit_code, failure.value.stdout, failure.value.stderr) == (3, "out\n", "err\n")
    assert failure.value.error == "exit status 3"


def test_what_cannot_start_says_why(sandbox):
    with pytest.raises(InvalidArgumentException, match="/nowhere"):
        sandbox.commands.run("true", cwd="/nowhere")
    with pytest.raises(AuthenticationException, match="nemo"):
        sandbox.commands.run("true", user="nemo")
    with pytest.raises(CommandExitException, match="/bin/none") as failure:
        sandbox.commands.run("true", shell=["/bin/none", "-c"])
    assert failure.value.exit_code == 127


def test_output_streams_while_the_command_runs(sandbox):
    command = sandbox.commands.run("echo first; read reply; echo $reply", background=True, stdin=True)
    result = command.wait(on_stdout=lambda text: text == "first\n" and command.send_stdin("second\n"))
    assert result.stdout == "first\nsecond\n"


def test_long_output_arrives_whole(sandbox):
    assert sandbox.commands.run("yes é | head -n 7000000").stdout == "é\n" * 7_000_000


def test_a_background_child_does_not_hold_the_call(sandbox):
    pid = sandbox.commands.run("sleep 600 & echo $!").stdout
    sandbox.commands.run(f"kill {pid}")


def test_a_timeout_kills_all_that_the_command_started(sandbox, eventually):
    with pytest.raises(TimeoutException):
        sandbox.commands.run("setsid sleep 600 & echo $! > child; wait", timeout=2)
    eventually(lambda: sandbox.commands.run("test -e /proc/$(cat child) || echo gone").stdout)


def test_input_is_sent_streamed_and_closed(sandbox):
    command = sandbox.commands.run("cat", background=True, stdin=True)
    command.send_stdin("a")
    sandbox.commands.stream_input(command.pid, ["b", b"c"])
    command.close_stdin()
    assert command.wait().stdout == "abc"
    assert sandbox.commands.run("cat").stdout == ""


def test_a_process_is_listed_reconnected_to_and_killed(sandbox):
    started = sandbox.commands.run("cat", background=True, stdin=True, envs={"A": "1"}, cwd="/tmp")
    started.disconnect()
    [listed] = [process for process in sandbox.commands.list() if process.pid == started.pid]
    assert (listed.cmd, listed.args, listed.envs, listed.cwd) == ("/bin/bash", ["-l", "-c", "cat"], {"A": "1"}, "/tmp")

    again = sandbox.commands.connect(started.pid)
    again.send_stdin("heard")
    with pytest.raises(CommandExitException) as killed:
        again.wait(on_stdout=lambda _: again.kill())
    assert (killed.value.stdout, killed.value.exit_code, killed.value.error) == ("heard", -1, "signal: killed")
    assert sandbox.commands.kill(started.pid) is False
    assert started.pid not in [process.pid for process in sandbox.commands.list()]
    with pytest.raises(NotFoundException):
        sandbox.commands.connect(4_000_000)


def test_a_connections_timeout_spares_the_process(sandbox):
    started = sandbox.commands.run("sleep 600", background=True)
    with pytest.raises(TimeoutException):
        sandbox.commands.connect(started.pid, timeout=1).wait()
    assert started.kill() is True


def test_a_terminal_is_typed_into_and_resized(sandbox):
    terminal, screen = sandbox.pty.create(PtySize(rows=24, cols=80)), []
    sandbox.pty.resize(terminal.pid, PtySize(rows=30, cols=100))
    sandbox.pty.send_stdin(terminal.pid, b"echo $TERM $(stty size)\n")
    sandbox.pty.stream_input(terminal.pid, ["exit\n"])
    assert terminal.wait(on_pty=screen.append).exit_code == 0
    assert b"xterm-256color 30 100\r\n" in b"".join(screen)


@pytest.mark.anyio
async def test_async_commands_stream_in_both_directions(async_sandbox):
    heard = asyncio.Queue()
    command = await async_sandbox.commands.run("cat", background=True, stdin=True, on_stdout=heard.put_nowait)
    async with async_sandbox.commands.stream_input(command.pid) as stream:
        for text in ("one", "two"):
            await stream.send(text)
            assert await asyncio.wait_for(heard.get(), 30) == text
    await command.close_stdin()
    assert (await command.wait()).stdout == "onetwo"


@pytest.mark.anyio
async def test_async_commands_run_side_by_side(async_sandbox):
    results = await asyncio.gather(*(async_sandbox.commands.run(f"echo {number}") for number in range(30)))
    assert [int(result.stdout) for result in results] == list(range(30))


@pytest.mark.anyio
async def test_an_async_terminal_is_reconnected_to(async_sandbox):
    first, screen = await async_sandbox.pty.create(PtySize(rows=24, cols=80), on_data=lambda _: None), []
    await first.disconnect()
    second = await async_sandbox.pty.connect(first.pid, on_data=screen.append)
    await async_sandbox.pty.send_stdin(first.pid, b"echo $((6 * 7)); exit\n")
    await second.wait()
    assert b"42\r\n" in b"".join(screen)
