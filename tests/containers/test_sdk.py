"""The real SageMaker Python SDK in local mode. It publishes its port on every interface."""

import os
import shutil
import subprocess
import tarfile

import numpy as np
import pytest
from support.container import CPU_IMAGE, ENGINE, engine
from support.models import assert_predicts, write_files, write_model
from support.server import free_port, until

pytestmark = pytest.mark.filterwarnings("ignore")  # The SDK is loud about its own age.

ROWS = [[1.0, 2.0, 3.0, 4.0], [4.0, 3.0, 2.0, 1.0], [0.5, -1.0, 0.0, 2.0]]
SCRIPT = """
    import torch

    def model_fn(model_dir):
        return torch.jit.load(f"{model_dir}/renamed.bin")
"""
SDK_CONFIG = 'SchemaVersion: "1.0"\nSageMaker: {PythonSDK: {Modules: {TelemetryOptOut: true}}}'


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
def model(docker_api, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    files = write_files(tmp_path, {"sdk.yaml": SDK_CONFIG, "source/inference.py": SCRIPT})
    for name, value in {
        "AWS_ACCESS_KEY_ID": "fake",
        "AWS_SECRET_ACCESS_KEY": "fake",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "SAGEMAKER_USER_CONFIG_OVERRIDE": str(files / "sdk.yaml"),
    }.items():
        monkeypatch.setenv(name, value)
    from sagemaker.local import LocalSession  # It reads its configuration as it is imported.
    from sagemaker.pytorch import PyTorchModel

    archive = tmp_path / "archive/model.tar.gz"  # The SDK unpacks it where it lies.
    archive.parent.mkdir()
    with tarfile.open(archive, "w:gz") as tar:
        # Under this name only the script finds it, so a right answer shows that the script ran.
        tar.add(write_model(tmp_path / "model") / "model.pt", "renamed.bin")
    label = f"sageserve-test={tmp_path}"
    session = LocalSession()
    session.config = {
        "local": {
            "local_code": True,
            "container_root": str(tmp_path),
            "serving_port": free_port(),
            "container_config": {"labels": [label]},
        }
    }
    yield PyTorchModel(
        model_data=f"file://{archive}",
        image_uri=CPU_IMAGE,
        role="arn:aws:iam::111111111111:role/unused",
        entry_point="inference.py",
        source_dir=str(files / "source"),
        code_location="s3://unused/code",  # Without it, the SDK asks AWS for a default bucket.
        sagemaker_session=session,
    )
    for container in engine("ps", "--all", "--quiet", f"--filter=label={label}").split():
        engine("rm", "--force", container, check=False)


def test_deploy_and_predict(model):
    predictor = model.deploy(1, instance_type="local", wait=False)
    try:
        for data in (np.array(ROWS, "float32"), np.array(ROWS), ROWS):
            assert_predicts(predictor.predict(data).tolist(), ROWS)
    finally:
        predictor.delete_endpoint()


@pytest.mark.parametrize("strategy", [None, "SingleRecord"])
def test_batch_transform(model, tmp_path, strategy):
    lines = "".join(",".join(map(str, row)) + "\n" for row in ROWS)
    source, output = write_files(tmp_path / "in", {"rows.csv": lines}), tmp_path / "out"
    output.mkdir()
    transformer = model.transformer(
        *(1, "local"),
        output_path=f"file://{output}",
        accept="text/csv",
        strategy=strategy,
        assemble_with="Line",
    )
    transformer.transform(
        f"file://{source}", content_type="text/csv", split_type="Line", wait=False
    )
    (result,) = output.rglob("rows.csv.out")
    assert_predicts(np.loadtxt(result, delimiter=",").tolist(), ROWS)
