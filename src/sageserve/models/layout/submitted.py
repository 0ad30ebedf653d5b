"""Turn SAGEMAKER_SUBMIT_DIRECTORY into a local folder."""

import shutil
from pathlib import Path
from typing import Any
from urllib.parse import unquote


def fetch_submitted(location: str, scratch: Path, mounted: Path | None = None) -> Path | None:
    """The folder of code, or None for a path that exists only on the client.

    `mounted` is where the SDK's local mode puts the folder of a `file://` location.
    """
    if location.lower().startswith("s3://"):
        return _unpack(_download(location, scratch / "sourcedir.tar.gz"), scratch)
    name = location.removeprefix("file://")
    candidates = [Path(name)]
    if name != location:
        candidates += [Path(unquote(name)), *([mounted] if mounted else [])]
    for path in candidates:
        if path.is_dir():
            return path.absolute()
        if path.is_file():
            return _unpack(path, scratch)
    return None


def _unpack(archive: Path, scratch: Path) -> Path:
    from sageserve.models.archive import unpack

    folder = scratch / "submitted"
    unpack(archive, folder)
    return folder


def _download(url: str, target: Path) -> Path:
    from sageserve.models.aws import AwsService

    bucket, _, key = url[len("s3://") :].partition("/")

    def download(s3: Any) -> None:
        body = s3.get_object(Bucket=bucket, Key=key)["Body"]
        with target.open("wb") as file:
            shutil.copyfileobj(body, file)

    AwsService("s3").call(
        download,
        doing=f"download {url} (SAGEMAKER_SUBMIT_DIRECTORY)",
        advice="It must be a tarball that the execution role may read with s3:GetObject. "
        "Or put the script in the model's code/ folder, which needs no network.",
    )
    return target
