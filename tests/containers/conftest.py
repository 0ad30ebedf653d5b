import os
import shutil
import subprocess

import pytest
from support.container import ENGINE
from support.models import write_files
from support.server import until

SDK_CONFIG = """
    SchemaVersion: "1.0"
    SageMaker:
      PythonSDK:
        Modules:
          TelemetryOptOut: true
          Session: {DefaultS3Bucket: my-bucket}  # Or the SDK asks STS for the account's number.
"""


@pytest.fixture
def docker_api(tmp_path_factory, monkeypatch):
    """The SDK drives Compose, which reaches podman through Docker's API."""
    assert shutil.which("docker"), "The SDK needs the `docker` client on PATH, also with podman."
    if "podman" not in ENGINE:
        yield
        return
    socket = tmp_path_factory.mktemp("api") / "podman.sock"
    monkeypatch.setenv("DOCKER_HOST", f"unix://{socket}")
    with subprocess.Popen([ENGINE, "system", "service", "--time=0", f"unix://{socket}"]) as service:
        try:
            until(socket.exists)
            yield
        finally:
            service.terminate()


@pytest.fixture
def without_aws(tmp_path, monkeypatch):
    """Import the SDK after this, since it reads its configuration then."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_ACCESS_KEY_ID": "fake",
        "AWS_SECRET_ACCESS_KEY": "fake",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "SAGEMAKER_USER_CONFIG_OVERRIDE": f"{tmp_path}/sdk.yaml",
    }.items():
        monkeypatch.setenv(name, value)
    write_files(tmp_path, {"sdk.yaml": SDK_CONFIG})
