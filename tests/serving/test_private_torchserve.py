"""TorchServe's gRPC ports cannot be closed, so they must refuse other local processes."""

import json
from datetime import datetime

import grpc
import pytest
from support.models import assert_predicts, base_with, write_model
from support.server import Server

from sageserve.models.packaging import package_mar

pytestmark = pytest.mark.only_on("torchserve")

ROWS = [[1, 2, 3, 4]]
UNREGISTER = "/org.pytorch.serve.grpc.management.ManagementAPIsService/UnregisterModel"
PING = "/org.pytorch.serve.grpc.inference.InferenceAPIsService/Ping"
NAMES_THE_MODEL = b"\x0a\x05model"  # The protobuf message whose first field is "model".
# Many a config.properties has these, and neither may take effect.
CARELESS = "disable_token_authorization=true\ntoken_expiration_min=0"


def status_of(port, method):
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            channel.unary_unary(method)(NAMES_THE_MODEL, timeout=30)
        except grpc.RpcError as error:
            return error.code().name
    return "OK"


@pytest.mark.parametrize("stock_worker", [False, True])
def test_grpc_refuses_a_neighbour_and_our_own_keys_last(tmp_path, stock_worker):
    if stock_worker:
        (tmp_path / "model").mkdir()
        package_mar(write_model(tmp_path / "source"), tmp_path / "model/model.mar")
    else:
        base_with(tmp_path)
    (tmp_path / "config.properties").write_text(CARELESS)
    variables = {
        "SAGESERVE_STOCK_WORKER": stock_worker,
        "SAGEMAKER_MODEL_SERVER_WORKERS": 1,
        "TS_CONFIG_FILE": tmp_path / "config.properties",
        "TS_DISABLE_TOKEN_AUTHORIZATION": "true",
    }
    with Server(tmp_path, **variables) as server:
        ports = [each.laddr.port for each in server.ready().child("java").net_connections("inet")]
        for method in (UNREGISTER, PING):  # Each port has one of the two services.
            statuses = {status_of(port, method) for port in ports}
            assert statuses == {"PERMISSION_DENIED", "UNIMPLEMENTED"}
        assert_predicts(server.invoke(ROWS).json(), ROWS)

        keys = json.loads(next(server.temp.glob("*/key_file.json")).read_text())
        for api in ("inference", "management"):
            assert int(keys[api]["expiration time"][:4]) > datetime.now().year + 50
            assert keys[api]["key"] not in server.log
        assert "overruled: token_expiration_min." in server.log
