"""Replacing a file only once the new one is whole, and clearing away the drafts of saves that were killed.

A draft is written in a hidden folder beside its target. The saver holds a lock on a file of the folder's name plus
".lock", which is made before the folder and deleted after it. The system drops the lock however the saver ends.
"""

import contextlib
import os
import platform
import secrets
import shutil
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_PREFIX = ".opsmith-draft-"
# A network file system may keep each host's locks to itself, or have none. No save takes this long.
_ABANDONED_AFTER_SECONDS = 24 * 3600


def _own_prefix() -> str:
    return f"{_PREFIX}{zlib.crc32(os.fsencode(platform.node())):08x}-"


def _lock(file: BinaryIO, wait: bool) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_LOCK if wait else msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _remove_if_abandoned(lock: Path) -> None:
    is_old = time.time() - lock.stat().st_mtime > _ABANDONED_AFTER_SECONDS
    with lock.open("r+b") as file:
        if not (is_old or (lock.name.startswith(_own_prefix()) and _lock(file, wait=False))):
            return
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(lock.with_suffix(""))
    lock.unlink()


@contextlib.contextmanager
def draft_folder(parent: Path) -> Iterator[Path]:
    for other in parent.glob(f"{_PREFIX}*.lock"):
        # It may be another user's, or have gone meanwhile.
        with contextlib.suppress(OSError):
            _remove_if_abandoned(other)
    folder = parent / (_own_prefix() + secrets.token_hex(8))
    lock = folder.with_name(f"{folder.name}.lock")
    try:
        with lock.open("xb") as file:
            _lock(file, wait=True)
            folder.mkdir(mode=0o700)
            try:
                yield folder
            finally:
                shutil.rmtree(folder, ignore_errors=True)
    finally:
        with contextlib.suppress(OSError):
            lock.unlink()


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a file to write, which takes the place of `path` only once it is whole."""
    target = Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111 (pathlib refuses a name like "~old")
    if target.exists() and not target.is_file():
        raise OSError(f"{os.fspath(path)!r} is not a regular file\n  fix: give the name of a file")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {str(target.parent)!r} to save in\n  fix: make it first")
    with draft_folder(target.parent) as folder:
        # safetensors may make its file private, so the usual permissions are taken from another.
        draft, usual = folder / "draft", folder / "usual"
        usual.touch()
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        shutil.copymode(target if target.exists() else usual, draft)
        draft.replace(target)
