"""Ray Serve on one node, with the options for throughput that its documentation recommends."""

import os
from pathlib import Path

# Ray reads these as it is imported, and its processes inherit them.
os.environ.update(
    RAY_SERVE_THROUGHPUT_OPTIMIZED="1",
    RAY_SERVE_ENABLE_HA_PROXY="1",
    RAY_SERVE_HAPROXY_NBTHREAD="1",
    # HAProxy's access log has no switch. This ends the line that would send it to syslog.
    RAY_SERVE_HAPROXY_LOG_TARGET="stderr local0 emerg #",
    RAY_SERVE_HAPROXY_METRICS_ENABLED="0",
    RAY_SERVE_HAPROXY_CONFIG_FILE_LOC=os.path.abspath("haproxy.cfg"),
    RAY_SERVE_HAPROXY_SOCKET_PATH=os.path.abspath("haproxy.sock"),
    RAY_SERVE_HAPROXY_SERVER_STATE_BASE=os.getcwd(),
    RAY_SERVE_HAPROXY_SERVER_STATE_FILE=os.path.abspath("haproxy.state"),
    RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S="60",  # Beside other servers, 5 s may not be enough.
    RAY_enable_metrics_collection="0",
    RAY_USAGE_STATS_ENABLED="0",
    # With clusters on, Ray replaces a loopback address with the one that leads to a public host.
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    HOME=os.getcwd(),  # See `main`.
    PYTHONPATH=os.path.dirname(__file__),
)

import ray
from ray import serve
from starlette.responses import Response

BATCH_SIZE = int(os.environ["BATCH_SIZE"])
WORKERS = int(os.environ["WORKERS"])


class Single:
    def __init__(self):
        import task  # Not above, so that only the replicas import torch.

        self.task, self.encode = task.load(), task.encode

    async def __call__(self, request):
        prediction = await self.predict(self.task.from_bytes(await request.body()))
        return Response(self.encode(prediction), media_type="application/json")

    async def predict(self, data):
        return self.task.predict(data)


class Batched(Single):
    @serve.batch(
        max_batch_size=BATCH_SIZE, batch_wait_timeout_s=int(os.environ["BATCH_DELAY_MS"]) / 1000
    )
    async def predict(self, data):
        return self.task.predict_batch(data)


def main():
    # Without this file, Ray asks three clouds' metadata services, even with usage reports off.
    Path("ray_bootstrap_config.yaml").write_text("{}")
    ray.init(
        address="local",
        _node_ip_address="127.0.0.1",
        num_cpus=WORKERS,
        num_gpus=0,
        resources={"TPU": 0},  # On a host with one, Ray would ask its metadata service about it.
        object_store_memory=100 * 2**20,
        include_dashboard=False,
        log_to_driver=False,
    )
    logging = {"enable_access_log": False, "log_level": "WARNING"}
    http = {"host": "127.0.0.1", "port": int(os.environ["PORT"])}
    serve.start(http_options=http, logging_config=logging)
    deployment = serve.deployment(
        Batched if BATCH_SIZE > 1 else Single,
        num_replicas=WORKERS,
        max_ongoing_requests=1000,
        logging_config=logging,
    )
    serve.run(deployment.bind(), route_prefix="/invocations", blocking=True)


if __name__ == "__main__":
    main()
