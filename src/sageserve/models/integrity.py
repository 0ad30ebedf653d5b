"""Telling what is wrong with one of a model's files, without loading it."""

import errno
import json
import os
import re
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from sageserve.errors import ModelError, shortage
from sageserve.text import encoding_of

COPY_AGAIN = "Copy, download or save it again."

_START_BYTES = 512
_MAX_HEADER_BYTES = 100_000_000  # safetensors itself reads no longer header.
_ZIP, _GZIP, _PICKLE = b"PK\x03\x04", b"\x1f\x8b", b"\x80"
_PACK_AGAIN = "and pack the model again."
# Each of these stands in for a file, and is known by how it starts.
_PLACEHOLDERS = {
    rb"version https://(git-lfs|hawser)": f"a Git LFS pointer. Run 'git lfs pull' {_PACK_AGAIN}",
    rb"# xet version": f"a Xet pointer. Fetch the file itself with 'hf download', {_PACK_AGAIN}",
    rb"(/|(\.\./)*\.git/)annex/objects/": f"a git-annex pointer. Run 'git annex get' {_PACK_AGAIN}",
    rb"(\.\./)+blobs/[0-9a-f]{40,64}\s*$": (
        "the text of a link into a Hub cache. Copy the model again, following links (cp -rL)."
    ),
    rb"(?i)\s*<(!doctype html|html[\s>]|\?xml |Error>)": (
        "an HTML or XML page, such as a failed download leaves. Download the file itself: check "
        "the address and your access to it."
    ),
}


def refuse_damaged(path: Path) -> None:
    if damage := describe_damage(path):
        raise ModelError(damage)


def describe_damage(path: Path) -> str | None:
    """Say what is wrong with a file and how to mend it, or return None if it looks sound.

    Of a file of weights, only the header or the table of contents is read.
    """
    try:
        if not path.is_file():
            return _describe_absence(path)
        size = path.stat().st_size
        with path.open("rb") as file:
            start = file.read(_START_BYTES)
            if not start:
                return f"{path} is empty. {COPY_AGAIN}"
            for pattern, what in _PLACEHOLDERS.items():
                if re.match(pattern, start.removeprefix(b"\xef\xbb\xbf")):
                    return f"{path} is {what}"
            check = _CHECKS.get(path.suffix.lower())
            file.seek(0)
            fault = check(file, start, size) if check else None
    except OSError as error:
        if shortage(error) or error.errno == errno.ENOMEM:
            raise
        return (
            f"{path} cannot be read: {error.strerror}. Check that the server's user, "
            f"{os.getuid()}, may read it (chmod -R a+rX makes a model readable by everyone)."
        )
    return f"{path} ({size} bytes) {fault}" if fault else None


def describe_corruption(path: Path) -> str | None:
    """Read the whole of a zip that torch could not load, and say if a checksum in it is wrong."""
    try:
        with zipfile.ZipFile(path) as archive:
            # torch can be told to write no checksums.
            if not (any(member.CRC for member in archive.infolist()) and archive.testzip()):
                return None
    except (zipfile.BadZipFile, zlib.error, EOFError):
        pass
    except (OSError, ValueError, RuntimeError):
        return None
    return f"{path} is corrupt: its content does not match its checksums. {COPY_AGAIN}"


def _describe_absence(path: Path) -> str:
    if os.path.exists(path):
        return f"{path} is a folder, a pipe or a device, where a file must be. {COPY_AGAIN}"
    if path.is_symlink():
        target = os.readlink(path)
        if "annex/objects/" in target:
            return f"{path} is a git-annex link with no content. Run 'git annex get' {_PACK_AGAIN}"
        return (
            f"{path} is a broken link to {target}. Copy or pack the model again, following links "
            "(cp -rL, tar -h or sageserve package)."
        )
    if path.with_name(f"{path.name}.dvc").exists():
        return f"{path} is missing, and only its DVC pointer is there. Run 'dvc pull' {_PACK_AGAIN}"
    return f"{path} is missing. {COPY_AGAIN}"


def _wrong_content(start: bytes, expected: str) -> str:
    """Describe a file that is not in the format of its name, by what it seems to hold."""
    if not start.strip(b"\0"):
        return f"starts with nothing but zeros, as an unfinished download does. {COPY_AGAIN}"
    if start.startswith(_GZIP):
        return f"is compressed with gzip, and is not {expected}. Unpack it."
    if start.startswith(b"GGUF"):
        return f"holds GGUF weights, and is not {expected}. Use the model's PyTorch files."
    if _looks_like_safetensors(start):
        return f"holds safetensors, and is not {expected}. End its name in .safetensors."
    if start.startswith(_ZIP):
        return f"is a zip file, as torch.save writes, and is not {expected}. {COPY_AGAIN}"
    if re.fullmatch(rb"[ -~\s]+", start):
        # A failed download often leaves the server's complaint, such as "Entry not found".
        return f"is not {expected}, but the text {start.decode().strip()[:80]!r}. {COPY_AGAIN}"
    return f"is cut short or is not {expected}. {COPY_AGAIN}"


def _looks_like_safetensors(start: bytes) -> bool:
    return start[8:9] == b"{" and int.from_bytes(start[:8], "little") <= _MAX_HEADER_BYTES


def _check_safetensors(file: BinaryIO, start: bytes, size: int) -> str | None:
    """Compare a file's size with what its header promises."""
    if not _looks_like_safetensors(start):
        return _wrong_content(start, "a safetensors file")
    header_size = int.from_bytes(file.read(8), "little")
    if 8 + header_size > size:
        return f"is cut short within its header. {COPY_AGAIN}"
    try:
        tensors = json.loads(file.read(header_size))
        ends = [each["data_offsets"][1] for name, each in tensors.items() if name != "__metadata__"]
        expected = 8 + header_size + max(ends, default=0)
    except (ValueError, LookupError, TypeError, RecursionError):
        return f"has a corrupt header. {COPY_AGAIN}"
    if size == expected:
        return None
    fault = "is cut short" if size < expected else "is too long"
    return f"{fault}: by its header it has {expected} bytes. {COPY_AGAIN}"


def _check_torch(file: BinaryIO, start: bytes, size: int) -> str | None:
    """Check that a zip has its table of contents, which comes last. An older pickle has none."""
    if start.startswith(_PICKLE) and not _looks_like_safetensors(start):
        return None
    if not start.startswith(_ZIP):
        return _wrong_content(start, "a PyTorch file")
    try:
        zipfile.ZipFile(file).close()
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return f"is cut short, or its end is corrupt. {COPY_AGAIN}"
    return None


def _check_text(file: BinaryIO, start: bytes, size: int) -> str | None:
    if not start.strip(b"\0") or start.startswith(_GZIP):
        return _wrong_content(start, "text")
    if encoding_of(start).startswith(("utf-16", "utf-32")):
        return "is in UTF-16 or UTF-32, which transformers cannot read. Save it as UTF-8."
    try:
        file.read().decode()
    except UnicodeDecodeError as error:
        return f"is not UTF-8 text at byte {error.start}, or is cut short there. {COPY_AGAIN}"
    return None


def _check_json(file: BinaryIO, start: bytes, size: int) -> str | None:
    if fault := _check_text(file, start, size):
        return fault
    if encoding_of(start) == "utf-8-sig":
        return "starts with a BOM, which transformers cannot read. Save it as UTF-8 without one."
    if not start.lstrip().startswith((b"{", b"[")):
        return _wrong_content(start, "a JSON object")
    file.seek(0)
    try:
        json.load(file)
    except (ValueError, RecursionError) as error:
        return f"is cut short or is not valid JSON: {error}. Mend it, or copy it again."
    return None


def _check_sentencepiece(file: BinaryIO, start: bytes, size: int) -> str | None:
    """Step over a model's protobuf fields: its pieces, tagged as a newline, and then settings."""
    if re.match(rb"[A-Za-z0-9+/=]+ 0\r?\n", start):  # tiktoken's text files have the same name.
        return None
    if not start.startswith(b"\n"):
        return _wrong_content(start, "a SentencePiece model")
    content, offset, tag = file.read(), 0, 0
    while offset < size:
        tag = content[offset]
        length, offset = _read_varint(content, offset + 1)
        offset += length
    if offset > size or tag == ord("\n"):
        return f"is cut short or corrupt. {COPY_AGAIN}"
    return None


def _read_varint(content: bytes, offset: int) -> tuple[int, int]:
    """Return the number at an offset, and the next offset: past the end if the number is cut."""
    number = shift = 0
    while offset < len(content) and shift < 64:
        byte = content[offset]
        offset += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, offset
        shift += 7
    return 0, len(content) + 1


_CHECKS: dict[str, Callable[[BinaryIO, bytes, int], str | None]] = {
    ".safetensors": _check_safetensors,
    ".bin": _check_torch,
    ".pt": _check_torch,
    ".pth": _check_torch,
    ".pt2": _check_torch,
    ".json": _check_json,
    ".txt": _check_text,
    ".model": _check_sentencepiece,
    ".spm": _check_sentencepiece,
}
