"""The files in a folder or a zip. Nothing is unpacked under the name that an archive gives it."""

import contextlib
import datetime
import functools
import io
import os
import stat
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from grader.errors import UsageError

MAX_FILES = 50_000
MAX_CLASS_BYTES, MAX_STUDENT_BYTES = 4 * 2**30, 200 * 2**20  # of an archive, unpacked
MAX_INDEX_BYTES = 32 * 2**20  # of a zip's list of entries
LITTER = {"__MACOSX", "__pycache__", "node_modules", "site-packages", "Thumbs.db", "desktop.ini"}
UTF8_FLAG = 0x800
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, NotImplementedError, ValueError)


@dataclass(frozen=True)
class Upload:
    path: PurePosixPath
    size: int
    time: float
    read: Callable[[], bytes]  # raises UsageError, whose text completes "The file …"


def _is_litter(name: str) -> bool:
    return name in LITTER or name.startswith((".", "~$"))


def _text(name: str) -> str:
    """A Mac stores é as two characters, and a file name need not be Unicode at all."""
    return unicodedata.normalize("NFC", name.encode(errors="replace").decode())


def _refuse(reason: str) -> bytes:
    raise UsageError(reason)


@contextlib.contextmanager
def opened(source: Path, leaving_out: Path) -> Iterator[list[Upload]]:
    if source.is_dir():
        yield _in_folder(source, leaving_out.resolve())
    elif source.is_file():
        with source.open("rb") as file:
            try:
                found = in_zip(file, MAX_CLASS_BYTES)
            except UsageError as error:
                raise UsageError(f"{source} {error}") from None
            yield found
    else:
        raise UsageError(f"{source} does not exist; give a folder or a zip of submissions")


def _in_folder(source: Path, leaving_out: Path) -> list[Upload]:
    """An empty folder counts too: it may be a student's who handed in nothing."""
    found = []
    for parent, folders, names in os.walk(source):
        here = Path(parent)
        folders[:] = sorted(n for n in folders if not _is_litter(n) and not _is_ours(here / n))
        folders[:] = [n for n in folders if (here / n).resolve() != leaving_out]
        for name in (*folders, *sorted(n for n in names if not _is_litter(n))):
            facts = (here / name).lstat()
            path = PurePosixPath(_text((here / name).relative_to(source).as_posix()))
            if stat.S_ISDIR(facts.st_mode):
                found.append(folder_mark(path))
            else:
                read = functools.partial(_read_file, here / name)
                found.append(Upload(path, facts.st_size, facts.st_mtime, read))
        if len(found) > MAX_FILES:
            raise UsageError(f"{source} holds over {MAX_FILES:,} files; is it the right folder?")
    return found


def _is_ours(folder: Path) -> bool:
    return os.path.exists(folder / ".work" / "run.json")


def folder_mark(path: PurePosixPath) -> Upload:
    return Upload(path / ".folder", 0, 0, bytes)


def _read_file(path: Path) -> bytes:
    if path.is_symlink() or not path.is_file():
        return _refuse("is a link or a device, which could lead to somebody else's file")
    try:
        return path.read_bytes()
    except OSError as error:
        return _refuse(f"cannot be read: {error.strerror}")


def in_zip(file: io.BufferedIOBase, most_bytes: int) -> list[Upload]:
    try:
        end = zipfile._EndRecData(file)  # type: ignore[attr-defined]  # ZipFile reads all at once
        if end and end[zipfile._ECD_SIZE] > MAX_INDEX_BYTES:  # type: ignore[attr-defined]
            raise UsageError(f"holds too many files; the limit is {MAX_FILES:,}")
        archive = zipfile.ZipFile(file)
    except DAMAGE:
        raise UsageError("is no zip archive, or is damaged or truncated") from None
    entries = archive.infolist()
    if len(entries) > MAX_FILES:
        raise UsageError(f"holds {len(entries):,} files, and the limit is {MAX_FILES:,}")
    if (size := sum(entry.file_size for entry in entries)) > most_bytes:
        raise UsageError(f"unpacks to {size >> 20:,} MB, and the limit is {most_bytes >> 20:,}")
    return [upload for entry in entries if (upload := _entry(archive, entry))]


def _entry(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Upload | None:
    name = entry.filename
    if not entry.flag_bits & UTF8_FLAG:  # a Mac's are UTF-8 without saying so
        with contextlib.suppress(UnicodeError):
            name = name.encode("cp437").decode()
    name = _text(name).replace("\\", "/")
    parts = [part for part in name.split("/") if part not in ("", ".")]
    read = functools.partial(_read_entry, archive, entry)
    if ".." in parts or name.startswith("/") or name[1:3] == ":/":
        return Upload(_outside(name, parts), 0, 0, lambda: _refuse("points outside its folder"))
    if not parts or any(map(_is_litter, parts)):
        return None
    if name.endswith("/"):
        return folder_mark(PurePosixPath(*parts))
    try:
        time = datetime.datetime(*entry.date_time).timestamp()
    except ValueError:
        time = 0
    return Upload(PurePosixPath(*parts), entry.file_size, time, read)


def _outside(name: str, parts: list[str]) -> PurePosixPath:
    """It stays with the folder that it began in, as one refused file."""
    inside = parts[: parts.index("..")] if ".." in parts and name[0] != "/" else []
    return PurePosixPath(*inside, f".outside {name.replace('/', '|')}")


def _read_entry(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bytes:
    if stat.S_ISLNK(entry.external_attr >> 16):
        return _refuse("is a link, which could lead to somebody else's file")
    if entry.flag_bits & 1:
        return _refuse("is locked with a password")
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        return _refuse("is not compressed with Deflate, the only method that unpacks in steps")
    try:
        with archive.open(entry) as file:
            return file.read(entry.file_size)  # and no more, whatever the data would expand to
    except DAMAGE as error:
        return _refuse(f"is damaged in the archive ({error})")
