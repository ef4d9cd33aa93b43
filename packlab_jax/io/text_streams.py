"""Opening UTF-8 text files, plain or gzipped."""

import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

GZIP_ERRORS = (EOFError, gzip.BadGzipFile, zlib.error)
_MAX_GZIP_RATIO = 1032  # the limit of DEFLATE
_GZIP_LEVEL = 1  # the slower levels barely improve the compression of digits


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def compute_max_text_bytes(path: Path) -> int:
    """Return an upper bound on the size of the file's text after decompression."""
    return path.stat().st_size * (_MAX_GZIP_RATIO if is_gzipped(path) else 1)


def open_text_file(path: Path) -> IO[str]:
    open_file: Any = gzip.open if is_gzipped(path) else open
    return open_file(path, "rt", encoding="utf-8-sig")


@contextlib.contextmanager
def create_text_file(path: Path, compress: bool) -> Iterator[IO[str]]:
    with path.open("wb") as raw_file:
        stream: Any = raw_file
        if compress:  # without a name or time in the header, equal packings give equal bytes
            stream = gzip.GzipFile("", "wb", _GZIP_LEVEL, raw_file, mtime=0)
        with io.TextIOWrapper(stream, encoding="utf-8", newline="\n") as file:
            yield file
