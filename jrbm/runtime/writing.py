"""Files that are written whole or not at all."""

import contextlib
import os
import secrets
import stat
import sys
import time
from pathlib import Path

# In seconds. On Windows, a virus scanner or a reader holds a file for a moment.
_PAUSES = (0.01, 0.05, 0.2, 0.75)


def _open_stream(path: Path) -> int | None:
    """Returns the descriptor if this process already writes to `path`, as to /dev/stdout."""
    descriptors = [1, 2]
    if path.parent.name == "fd" and path.name.isdecimal():
        descriptors.insert(0, int(path.name))
    for descriptor in descriptors:
        with contextlib.suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def _copy_access(old: os.stat_result, path: Path) -> None:
    """Gives `path` the owner, group and permissions of the file that it will replace."""
    if os.name == "posix":
        # Only a privileged user may give a file away, and only a member to a group.
        for owner, group in (-1, old.st_gid), (old.st_uid, -1):
            with contextlib.suppress(OSError):
                os.chown(path, owner, group)
    mode = stat.S_IMODE(old.st_mode)
    if path.stat().st_gid != old.st_gid:
        # The old group's rights must not pass to another.
        mode &= ~stat.S_IRWXG
    with contextlib.suppress(OSError):  # Some file systems keep no modes.
        path.chmod(mode)


def _replace(source: Path, target: Path) -> None:
    """Renames `source` to `target`, and waits a little if another program holds that."""
    for pause in _PAUSES:
        try:
            return os.replace(source, target)
        except PermissionError:
            time.sleep(pause)
    os.replace(source, target)


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Replaces the file at `path` in one step, so that a failure leaves the old one whole.

    An open stream is written to where it stands.
    """
    descriptor = _open_stream(Path(path))
    if descriptor is not None:
        sys.stdout.flush()
        with open(descriptor, "wb", closefd=False) as stream:
            stream.write(content)
        return
    target = Path(path).resolve()
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise ValueError(f"{path} is a device or a pipe. Give the path of an ordinary file.")
    temporary = target.with_name(f".jrbm-{secrets.token_hex(8)}.tmp")
    old = target.stat() if target.is_file() else None
    try:
        # Until it has the old file's permissions, nobody else may read it.
        mode = 0o666 if old is None else 0o600
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if old is not None:
            _copy_access(old, temporary)
        _replace(temporary, target)
    except OSError as error:
        # Name the caller's file, not the temporary one.
        raise type(error)(error.errno, error.strerror or str(error), os.fspath(path)) from error
    finally:
        if temporary.exists():
            temporary.unlink()
