"""Runs in a sandbox: `change SEED` changes its files at random, and `describe` prints them."""

# ruff: noqa: PTH101, PTH102, PTH103, PTH104, PTH107, PTH114, PTH115, PTH118, PTH123, PTH211
# `pathlib` takes no bytes, and some names here are not text.

import contextlib
import hashlib
import os
import random
import shutil
import stat
import sys

# The image has all but the first.
ROOTS = [b"/work", b"/usr/lib/python3.11/email", b"/usr/lib/python3.11/unittest", b"/etc/apt", b"/var/lib/dpkg/info"]
NAMES = [b"a", b"a b", b"a.b", b"-x", b"line\nbreak", b"\xff\xfe", "\u00e9\u4e16".encode(), b"n" * 255, b".*"]
CHANGES = 150


def entries(roots):
    for root in filter(os.path.exists, roots):
        yield root
        for folder, folders, files in os.walk(root):
            folders.sort()
            yield from (os.path.join(folder, name) for name in sorted(folders + files))


def remove(path):
    shutil.rmtree(path) if stat.S_ISDIR(os.lstat(path).st_mode) else os.remove(path)


def write(path, mode, content, offset=0):
    if not os.path.lexists(path) or stat.S_ISREG(os.lstat(path).st_mode):
        with open(path, mode) as file:
            file.seek(offset)
            file.write(content)


def change_one(rng, old, new):
    def rewrite_in_secret():
        before = os.lstat(old)
        write(old, "r+b", b"!" * min(1, before.st_size))
        os.utime(old, ns=(before.st_atime_ns, before.st_mtime_ns), follow_symlinks=False)

    def replace(make):
        remove(old)
        make(old)

    rng.choice(
        [
            lambda: write(new, "wb", rng.randbytes(rng.choice([0, 1, 511, 512, 70_000]))),
            lambda: write(new, "wb", b"after a hole", 1 << 20),
            lambda: write(old, "ab", b"more"),
            rewrite_in_secret,
            lambda: os.mkdir(new, rng.choice([0o755, 0o700, 0o1777])),
            lambda: os.makedirs(os.path.join(new, *rng.choices(NAMES[:4], k=4))),
            lambda: remove(old),
            lambda: replace(os.mkdir),
            lambda: replace(lambda path: write(path, "wb", b"now a file")),
            lambda: replace(lambda path: os.symlink(b"elsewhere", path)),
            # Python copies a folder that the overlay cannot rename.
            lambda: os.path.lexists(new) or new.startswith(old) or shutil.move(os.fsdecode(old), os.fsdecode(new)),
            lambda: os.rename(old, new),
            lambda: os.symlink(rng.choice([b"/nowhere", b"./x//y/", b"t" * 200]), new),
            lambda: os.link(old, new, follow_symlinks=False),
            lambda: os.mkfifo(new),
            lambda: os.path.islink(old) or os.chmod(old, rng.choice([0, 0o444, 0o4755, 0o2770, 0o777])),
            lambda: os.lchown(old, rng.choice([0, 1, 1000, 65534]), rng.choice([0, 7, 65534])),
            lambda: os.utime(old, (0, rng.randrange(2**31)), follow_symlinks=False),
            lambda: os.setxattr(old, "user.note", rng.randbytes(5), follow_symlinks=False),
        ]
    )()


def change(seed):
    rng = random.Random(seed)
    os.makedirs(ROOTS[0], exist_ok=True)
    for _ in range(CHANGES):
        root, other = rng.choices(ROOTS, k=2)
        folders = [path for path in entries([other]) if stat.S_ISDIR(os.lstat(path).st_mode)]
        new = os.path.join(rng.choice(folders), rng.choice(NAMES))
        # Many changes do not fit the entry that they are tried on.
        with contextlib.suppress(OSError):
            change_one(rng, rng.choice(list(entries([root]))[1:] or [new]), new)


def describe():
    first_names = {}
    for path in entries(ROOTS):
        found = os.lstat(path)
        facts = [path, oct(found.st_mode), found.st_uid, found.st_gid]
        if stat.S_ISLNK(found.st_mode):
            facts.append(os.readlink(path))
        elif stat.S_ISREG(found.st_mode):
            with open(path, "rb") as file:
                facts += [hashlib.sha256(file.read()).hexdigest()[:16], int(found.st_mtime)]
            facts.append(first_names.setdefault((found.st_dev, found.st_ino), path))
        with contextlib.suppress(OSError):
            facts.append(os.getxattr(path, "user.note", follow_symlinks=False))
        print(*facts)


if __name__ == "__main__":
    change(sys.argv[2]) if sys.argv[1] == "change" else describe()
