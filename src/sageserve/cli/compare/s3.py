"""The objects under an s3:// prefix, as files."""

import functools
import io
from collections.abc import Callable, Iterator
from typing import Any

from sageserve.cli.inputs import InputError, is_data
from sageserve.config.settings import MIB
from sageserve.errors import ModelError
from sageserve.models.aws import AwsService

_RANGE_BYTES = 4 * MIB
_ADVICE = "Check the address and the region, and that you may use s3:ListBucket and s3:GetObject."


def objects_at(url: str) -> Iterator[tuple[str, Callable[[], io.BufferedReader]]]:
    name, _, prefix = url[len("s3://") :].partition("/")
    bucket = _Bucket(name)
    # A folder comes first, or the capture of `shop` would take in that of `shop-test`.
    for start in dict.fromkeys([prefix and prefix.removesuffix("/") + "/", prefix]):
        is_found = False
        for entry in bucket.entries(start):
            below = entry["Key"][start.rfind("/") + 1 :]
            if entry["Size"] and is_data(below.split("/")):
                is_found = True
                yield f"s3://{name}/{entry['Key']}", functools.partial(bucket.open, entry)
            if entry["Key"] == prefix and is_found:  # It names one object, which sorts first.
                return
        if is_found:
            return
    raise InputError(f"There are no files under {url}. Check the prefix.")


class _Bucket:
    def __init__(self, name: str) -> None:
        self._name = name
        self._s3 = AwsService("s3")

    def entries(self, prefix: str) -> Iterator[dict[str, Any]]:
        where = {"Bucket": self._name, "Prefix": prefix}
        while True:
            page = self._call(lambda s3: s3.list_objects_v2(**where), "list", prefix)
            yield from page.get("Contents", ())
            if not page.get("IsTruncated"):
                return
            where["ContinuationToken"] = page["NextContinuationToken"]

    def open(self, entry: dict[str, Any]) -> io.BufferedReader:
        def fetch(start: int, stop: int) -> Any:
            where = {"Bucket": self._name, "Key": entry["Key"], "IfMatch": entry["ETag"]}
            where["Range"] = f"bytes={start}-{stop - 1}"
            return self._call(
                lambda s3: s3.get_object(**where)["Body"].read(), "read", entry["Key"]
            )

        return io.BufferedReader(_Ranges(fetch, entry["Size"]), _RANGE_BYTES)

    def _call(self, work: Callable[[Any], Any], verb: str, key: str) -> Any:
        try:
            return self._s3.call(work, doing=f"{verb} s3://{self._name}/{key}", advice=_ADVICE)
        except ModelError as error:  # The exit code must not blame the model.
            raise InputError(str(error)) from None


class _Ranges(io.RawIOBase):
    """One download would go stale while a slow model works, and could not be retried half way."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch, self._size, self._at = fetch, size, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        stop = min(self._at + len(buffer), self._size)
        data = self._fetch(self._at, stop) if stop > self._at else b""
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)
