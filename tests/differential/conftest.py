import contextlib
import os
from pathlib import Path

import psutil
import pytest
from support.server import Server, free_port

INCUMBENT = (
    "from sagemaker_pytorch_serving_container import serving, torchserve; "
    "torchserve.TS_CONFIG_FILE = os.path.abspath('ts.properties'); serving.main()"
)


class Reference(Server):
    """The incumbent or stock TorchServe, from an environment without sageserve, on loopback."""

    def __init__(self, base, code, *arguments, **variables):
        commands, port = Path(os.environ["REFERENCE_ENVIRONMENT"], "bin"), free_port()
        private = {
            "PATH": f"{commands}:{os.environ['PATH']}",
            "PYTHONDONTWRITEBYTECODE": "",  # Its own default, whatever the caller's shell says.
            "TEMP": base,
            "LOG_LOCATION": base / "logs",
            "METRICS_LOCATION": base / "logs",
            "SAGEMAKER_BIND_TO_PORT": port,
            "TS_INFERENCE_ADDRESS": f"http://127.0.0.1:{port}",
            "TS_MANAGEMENT_ADDRESS": f"http://127.0.0.1:{port}",
            "TS_ENABLE_METRICS_API": "false",
            "TS_GRPC_INFERENCE_PORT": 0,
            "TS_GRPC_MANAGEMENT_PORT": 0,
            "TS_DISABLE_TOKEN_AUTHORIZATION": "true",
        }
        code = f"import os; os.chdir({str(base)!r}); {code}"
        super().__init__(base, (commands / "python", "-c", code, *arguments), **private | variables)

    def __exit__(self, *error):
        with contextlib.suppress(psutil.NoSuchProcess):  # Neither passes a signal on.
            for child in self.children():
                child.kill()
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("STARTED_BY_TEST") == self._files.name:
                    process.kill()
        super().__exit__(*error)


@pytest.fixture(scope="session")
def reference():
    return Reference


@pytest.fixture(scope="session")
def incumbent():
    return lambda base: Reference(base, INCUMBENT, SAGEMAKER_MODEL_SERVER_WORKERS=1)
