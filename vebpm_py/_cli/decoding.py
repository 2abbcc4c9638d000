"""From a file of text, gzipped or not, to its content in UTF-8."""

import gzip
import io
import logging
import mmap
import re
import sys
from pathlib import Path

import numpy as np

from vebpm_py._cli.request import check_sizes

Bytes = bytes | mmap.mmap

HEAD_BYTES = 1 << 20

_ENCODINGS = "utf-8", "utf-16le", "utf-16be", "windows-1252"
_NOT_TEXT = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a workbook or an archive; save the table as CSV",
    rb"BZh\d1AY|\xfd7zXZ|\(\xb5/\xfd|\x1f\x8b": "compressed other than by one gzip; unpack it",
    rb"\x89HDF|PAR1\x15|\x93NUMPY": "not text; unpack it or name it .h5, .h5ad, .parquet or .npy",
}


def read_text(path: Path, encoding: str | None) -> Bytes:
    """Return the content, in which a line ends in LF or CRLF. A plain file is only mapped."""
    data = _read_bytes(path)
    for start, kind in _NOT_TEXT.items():
        if re.match(start, data[:16]):
            raise ValueError(f"{path} is {kind}")
    if encoding or np.frombuffer(data, np.uint8).max(initial=0) > 127:
        data = _decoded(data[:], encoding, path).removeprefix("\ufeff").encode()
    if b"\0" in data[:HEAD_BYTES]:
        raise ValueError(f"{path} has null bytes; if it is text, pass --encoding, as utf-16-le")
    return re.sub(rb"\r+\n|\r", b"\n", data) if re.search(rb"\r[^\n]", data[:HEAD_BYTES]) else data


def _read_bytes(path: Path) -> Bytes:
    if path.is_file() and (size := path.stat().st_size):
        check_sizes(bytes=size)
        with path.open("rb") as file:  # Copying a large file takes half as long as parsing it.
            data: Bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    else:
        data = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
    if data[:2] != b"\x1f\x8b":
        return data
    unpacked = io.BytesIO()
    with gzip.GzipFile(fileobj=io.BytesIO(data)) as stream:
        while unpacked.write(stream.read(1 << 26)):
            check_sizes(bytes=unpacked.tell())
    return unpacked.getvalue()


def _decoded(data: bytes, encoding: str | None, path: Path) -> str:
    if encoding:
        try:
            return data.decode(encoding)
        except (LookupError, UnicodeError) as error:
            raise ValueError(f"{path} cannot be read with --encoding {encoding}: {error}") from None
    from bs4 import UnicodeDammit

    logging.getLogger("bs4.dammit").disabled = True  # The refusal below says it better.
    found = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
    if found.contains_replacement_characters or found.original_encoding not in _ENCODINGS:
        raise ValueError(
            f"the encoding of {path} is not UTF-8, UTF-16 or Windows-1252; "
            "name it, as in --encoding mac_roman"
        )
    return found.unicode_markup or ""
