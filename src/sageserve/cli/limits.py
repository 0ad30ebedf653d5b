"""What SageMaker allows a real-time endpoint."""

from sageserve.config.settings import MIB

START_SECONDS = 480
SERVERLESS_START_SECONDS = 180
PING_SECONDS = 2
STOP_SECONDS = 30
INVOCATION_SECONDS = 60
STREAM_SECONDS = 480
PAYLOAD_BYTES = 25 * MIB
API_PAYLOAD_BYTES = 6 * MIB  # AWS's API reference gives this limit, and its FAQ the one above.
SERVERLESS_PAYLOAD_BYTES = 4 * MIB
JOB_PAYLOAD_MB = 100  # In batch transform.
