"""Writing files completely or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

type FilePath = str | os.PathLike[str]

# Within `commit_together`: the finished temporary file of each target.
_pending: ContextVar[dict[Path, Path] | None] = ContextVar("pending", default=None)


def check_target(path: FilePath) -> Path:
    """The file that a write to `path` would replace, with links followed."""
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"Cannot write {path}: it is not a regular file.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: its folder does not exist.")
    return target


def refuse_overwriting(source: FilePath | None, path: FilePath) -> None:
    """Raise if writing `path` would change `source`, a file or a folder of files."""
    if source is None:
        return
    read, target = Path(source).expanduser().resolve(), check_target(path)
    if read in target.parents or (target.exists() and read.exists() and target.samefile(read)):
        raise ValueError(f"Writing {path} would change the input, {source}. Choose another name.")


@contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once the block has succeeded."""
    target = check_target(path)
    temporary_path, pending = _make_temporary_path(target), _pending.get()
    try:
        with temporary_path.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        if pending is None:
            temporary_path.replace(target)
        else:
            pending[target] = temporary_path
    except BaseException:
        temporary_path.unlink(missing_ok=True)
        raise


@contextmanager
def commit_together() -> Iterator[None]:
    """Defer every `replacing` in the block, so that all targets are replaced or none is."""
    pending: dict[Path, Path] = {}
    token = _pending.set(pending)
    try:
        yield
        _replace_targets(pending)
    finally:
        _pending.reset(token)
        for temporary_path in pending.values():
            temporary_path.unlink(missing_ok=True)


def _replace_targets(pending: dict[Path, Path]) -> None:
    """Rename each temporary file to its target, and roll back if any rename fails."""
    backups = {target: _make_temporary_path(target) for target in pending if target.exists()}
    try:
        for target, backup in backups.items():
            try:
                backup.hardlink_to(target)
            except OSError:  # FAT and some network file systems have no hard links
                shutil.copy2(target, backup)
        for target, temporary_path in pending.items():
            temporary_path.replace(target)
    except BaseException:
        for target, temporary_path in pending.items():
            if temporary_path.exists():
                continue
            if target in backups:
                backups.pop(target).replace(target)
            else:
                target.unlink()
        raise
    finally:
        for backup in backups.values():
            backup.unlink(missing_ok=True)


def _make_temporary_path(target: Path) -> Path:
    return target.with_name(f".gpukm-{secrets.token_hex(8)}.tmp")
