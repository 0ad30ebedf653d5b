"""Version 3 of the SageMaker SDK, against a mock of AWS and in local mode.

Local mode publishes port 8080 on every interface.
"""

import io
import json
import runpy
import tarfile

import numpy as np
import pytest
from support.container import CPU_IMAGE, MODEL_BUILDER_IMAGE, Container, engine
from support.mock_server import mock_server
from support.models import assert_predicts, write_files, write_model
from support.pages import blocks
from support.server import until

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS = [[1.0, 2.0, 3.0, 4.0], [4.0, 3.0, 2.0, 1.0]]
SCRIPT = "def predict_fn(data, model): return model(data * 2)"
ROLE = "arn:aws:iam::111111111111:role/unused"
# One reply that suits every call to SageMaker that a deployment makes, and one for S3.
DESCRIPTION = {
    "ModelName": "model",
    "EndpointName": "shop",
    "EndpointArn": "arn:aws:sagemaker:us-east-1:111111111111:endpoint/shop",
    "EndpointStatus": "InService",
}
BUCKETS = b"""<ListAllMyBucketsResult><Buckets><Bucket>
<Name>my-bucket</Name><CreationDate>2026-01-01T00:00:00Z</CreationDate>
</Bucket></Buckets></ListAllMyBucketsResult>"""
# Importing the SDK makes an AWS client, which must not look for real credentials.
FAKE_AWS = {
    "AWS_ACCESS_KEY_ID": "fake",
    "AWS_SECRET_ACCESS_KEY": "fake",
    "AWS_EC2_METADATA_DISABLED": "true",
}


@pytest.fixture(scope="module")
def aws():
    """The mock's address, and the last body of each operation. The SDK keeps its first clients."""
    calls, replies = {}, {"POST": json.dumps(DESCRIPTION).encode(), "GET": BUCKETS, "PUT": b""}

    def answer(request):
        operation = request.headers.get("X-Amz-Target", request.command)
        calls[operation.removeprefix("SageMaker.")] = request.body
        return 200, replies[request.command]

    with mock_server(answer) as url:
        yield url, calls


@pytest.fixture
def aws_calls(aws, without_aws, monkeypatch):
    url, calls = aws
    calls.clear()
    monkeypatch.setenv("AWS_ENDPOINT_URL", url)
    monkeypatch.setenv("HTTPS_PROXY", url)  # For STS, whose address the SDK sets itself.
    monkeypatch.setenv("SAGEMAKER_VALIDATE_ROLE", "false")
    return calls


def run_example(words, folder, **names):
    """Run the manual's Python block that has these words, as a user's program."""
    (code,) = [
        block.text for block in blocks("docs/reference/deployment.md") if words in block.text
    ]
    runpy.run_path(write_files(folder, {"deploy.py": code}) / "deploy.py", names, "__main__")


def test_the_gpu_example_asks_for_the_ami(aws_calls, tmp_path):
    run_example("inference_ami_version", tmp_path, gpu_image_uri=CPU_IMAGE, role=ROLE)
    (variant,) = json.loads(aws_calls["CreateEndpointConfig"])["ProductionVariants"]
    assert variant["InferenceAmiVersion"] == "al2023-ami-sagemaker-inference-gpu-4-1"


def test_the_archive_of_an_inference_spec_is_served(aws_calls, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model("my-model")
    run_example("inference_spec=", tmp_path, image_uri=MODEL_BUILDER_IMAGE, role=ROLE)

    # As SageMaker does, unpack what was uploaded, and set the variables that the model names.
    with tarfile.open(fileobj=io.BytesIO(aws_calls["PUT"])) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # New in Python 3.11.4.
        archive.extractall(tmp_path / "ml/model")
    assert (tmp_path / "ml/model/code/serve.pkl").is_file()
    model = json.loads(aws_calls["CreateModel"])
    (definition,) = model.get("Containers") or [model["PrimaryContainer"]]
    variables = definition["Environment"] | FAKE_AWS | {"SAGEMAKER_MODEL_SERVER_WORKERS": 1}
    np.save(body := io.BytesIO(), np.array(ROWS, "float32"))
    for name in ("torchserve", "direct"):
        variables["SAGESERVE_ENGINE"] = name
        with Container(tmp_path / "ml", image=definition["Image"], **variables) as container:
            reply = container.ready().invoke(body.getvalue(), *["application/x-npy"] * 2)
            assert reply.status == 200, reply.body
            assert_predicts(np.load(io.BytesIO(reply.body)).tolist(), ROWS)
            assert container.stop() == 0


def test_model_builder_deploys_and_invokes(docker_api, aws_calls, tmp_path, monkeypatch):
    from docker.models.images import ImageCollection
    from sagemaker.serve import ModelBuilder
    from sagemaker.serve.builder.schema_builder import SchemaBuilder
    from sagemaker.serve.mode.function_pointers import Mode
    from sagemaker.serve.utils.types import ModelServer

    # The SDK always pulls, and there is no ECR here to pull from.
    monkeypatch.setattr(ImageCollection, "pull", ImageCollection.get)
    builder = ModelBuilder(
        image_uri=CPU_IMAGE,
        model_path=str(write_model(tmp_path / "model", SCRIPT)),
        model_server=ModelServer.TORCHSERVE,
        schema_builder=SchemaBuilder(ROWS, [[0.0] * 3] * 2),
        role_arn=ROLE,
        s3_model_data_url="s3://unused/model",  # Without it, the SDK asks AWS for a bucket.
        mode=Mode.LOCAL_CONTAINER,
    )
    builder.build()

    def containers():
        return engine("ps", "--all", "--quiet", f"--filter=volume={tmp_path}/model").split()

    try:
        endpoint = builder.deploy_local(endpoint_name="test")
        reply = json.load(endpoint.invoke(body=ROWS).body)
        # The SDK goes on to start a second one through Compose, which finds the port taken.
        until(lambda: len(containers()) == 2)
        endpoint.delete()
    finally:
        for container in containers():
            engine("rm", "--force", container, check=False)
    assert_predicts(reply, [[2 * number for number in row] for row in ROWS])
    assert aws_calls == {}
