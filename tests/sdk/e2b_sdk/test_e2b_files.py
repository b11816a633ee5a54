"""Files, folders, watchers and signed URLs."""

import asyncio
import io
import os
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from e2b import FileNotFoundException, FilesystemEventType, FileType, InvalidArgumentException

LARGE = os.urandom(3 << 20)


@pytest.mark.parametrize("content", [b"", b"a\r\n\xff--", LARGE[:300_000], LARGE], ids=len)
@pytest.mark.parametrize("options", [{}, {"use_octet_stream": True}, {"gzip": True}], ids=["form", "raw", "gzip"])
def test_bytes_come_back_unchanged(sandbox, content, options):
    written = sandbox.files.write("new folder/é.bin", content, **options)
    assert (written.name, written.path, written.type) == ("é.bin", "/home/user/new folder/é.bin", FileType.FILE)
    assert sandbox.files.read(written.path, format="bytes", gzip="gzip" in options) == content


def test_files_stream_and_go_in_batches(sandbox):
    sandbox.files.write("/tmp/streamed", io.BytesIO(LARGE))
    assert b"".join(sandbox.files.read("/tmp/streamed", format="stream")) == LARGE

    batch = {"/tmp/batch/1": b"a", "batch/2": LARGE, "~/batch/3": b"c"}
    written = sandbox.files.write_files([{"path": path, "data": data} for path, data in batch.items()])
    assert [file.path for file in written] == ["/tmp/batch/1", "/home/user/batch/2", "/home/user/batch/3"]
    assert {path: sandbox.files.read(path, format="bytes") for path in batch} == batch


def test_a_file_in_tmp_can_be_written_twice(sandbox):
    sandbox.commands.run("echo first > /tmp/twice")
    sandbox.files.write("/tmp/twice", "second")
    assert sandbox.files.read("/tmp/twice") == "second"


def test_the_user_decides_the_home_and_the_owner(sandbox):
    assert sandbox.files.write("mine", "", user="root").path == "/root/mine"
    sandbox.files.write("/opt/made/theirs", "")
    owners = [sandbox.files.get_info(path).owner for path in ("/root/mine", "/opt/made", "/opt/made/theirs")]
    assert owners == ["root", "user", "user"]


def test_entries_are_described_listed_moved_and_removed(sandbox):
    assert [sandbox.files.make_dir("tree/inner"), sandbox.files.make_dir("tree/inner")] == [True, False]
    sandbox.commands.run("cd tree; printf 12345 > inner/file; chmod 640 inner/file; ln -s inner link; ln -s no lost")

    info = sandbox.files.get_info("tree/inner/file")
    assert (info.name, info.type, info.size, info.mode) == ("file", FileType.FILE, 5, 0o640)
    assert (info.permissions, info.owner, info.group) == ("-rw-r-----", "user", "user")
    assert abs(datetime.now(UTC) - info.modified_time) < timedelta(minutes=1)
    assert [(entry.name, entry.type, entry.symlink_target) for entry in sandbox.files.list("tree", depth=2)] == [
        ("inner", FileType.DIR, None),
        ("file", FileType.FILE, None),
        ("link", FileType.SYMLINK, "inner"),
        ("lost", FileType.SYMLINK, "no"),
    ]

    assert sandbox.files.rename("tree/inner/file", "tree/other/name").path == "/home/user/tree/other/name"
    assert [sandbox.files.exists(path) for path in ("tree/inner/file", "tree/other/name")] == [False, True]
    sandbox.files.remove("tree")
    sandbox.files.remove("tree")
    assert not sandbox.files.exists("tree")


def test_what_is_missing_or_wrong_is_named(sandbox):
    for call in (sandbox.files.read, sandbox.files.list, sandbox.files.get_info, sandbox.files.watch_dir):
        with pytest.raises(FileNotFoundException, match="/missing"):
            call("/missing")
    with pytest.raises(InvalidArgumentException, match="/etc"):
        sandbox.files.read("/etc")
    with pytest.raises(InvalidArgumentException, match="/etc/passwd"):
        sandbox.files.make_dir("/etc/passwd")
    with pytest.raises(InvalidArgumentException, match="metadata"):
        sandbox.files.write("tagged", "", metadata={"k": "v"})
    with pytest.raises(InvalidArgumentException, match="path"):
        sandbox.files.remove("")


def test_a_broken_upload_leaves_the_old_file(sandbox):
    sandbox.files.write("precious", "old")
    cut_form = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\nnew'
    for headers, body in [
        ({"Content-Encoding": "gzip"}, b"this is not gzip"),
        ({"Content-Type": "multipart/form-data; boundary=b"}, cut_form),
        ({"Content-Type": "multipart/form-data; boundary=b"}, iter([cut_form])),
    ]:
        assert httpx.post(sandbox.upload_url("precious"), headers=headers, content=body).status_code == 400
    assert sandbox.files.read("precious") == "old"


def test_a_watcher_is_polled(sandbox, eventually):
    sandbox.files.make_dir("polled/inner")
    watcher, seen = sandbox.files.watch_dir("polled", recursive=True), []
    sandbox.commands.run("echo 1 > polled/inner/a; rm polled/inner/a")
    eventually(lambda: seen.extend(watcher.get_new_events()) or len(seen) >= 3)
    kinds = [FilesystemEventType.CREATE, FilesystemEventType.WRITE, FilesystemEventType.REMOVE]
    assert [(event.name, event.type) for event in seen] == [("inner/a", kind) for kind in kinds]
    watcher.stop()


@pytest.mark.anyio
async def test_the_async_sdk_writes_reads_and_watches(async_sandbox):
    files, seen = async_sandbox.files, asyncio.Queue()
    await files.make_dir("watched")
    watcher = await files.watch_dir("watched", on_event=seen.put_nowait, include_entry=True)
    await files.write("watched/a", LARGE, gzip=True)
    for kind in (FilesystemEventType.CREATE, FilesystemEventType.WRITE):
        event = await asyncio.wait_for(seen.get(), 30)
        assert (event.name, event.type, event.entry.size) == ("a", kind, len(LARGE))
    await watcher.stop()
    assert await files.read("watched/a", format="bytes") == LARGE
    assert [entry.name for entry in await files.list("watched")] == ["a"]


def test_a_signed_url_opens_one_file_one_way_for_a_while(sandbox):
    upload = sandbox.upload_url("signed+file", use_signature_expiration=600)
    download = sandbox.download_url("signed+file")
    assert httpx.post(upload, files={"file": ("ignored", b"0123456789")}).status_code == 200
    assert httpx.get(download).text == "0123456789"
    part = httpx.get(download, headers={"Range": "bytes=2-4"})
    assert (part.status_code, part.text) == (206, "234")

    refused = [
        httpx.get(upload),
        httpx.post(download, content=b"overwritten"),
        httpx.get(download.replace("signed", "other")),
        httpx.get(f"{download}&username=root"),
        httpx.get(sandbox.download_url("signed+file", use_signature_expiration=-5)),
    ]
    assert [response.status_code for response in refused] == [401] * len(refused)
