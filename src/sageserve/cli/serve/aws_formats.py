"""Errors in the shapes that SageMaker's runtime gives them, so that boto3 raises its own types."""

import json
import struct
import zlib

from aiohttp import web

_STATUSES = {
    "ValidationError": 400,
    "ModelError": 424,
    "ModelNotReadyException": 429,
    "ServiceUnavailable": 503,
}


class ServiceError(Exception):
    def __init__(self, code: str, message: str, **fields: object) -> None:
        super().__init__(message)
        self._code = code
        self._body = {"Message": message, **fields}

    def response(self) -> web.Response:
        headers = {"x-amzn-ErrorType": self._code}
        return web.json_response(self._body, status=_STATUSES[self._code], headers=headers)


def invalid(message: str) -> ServiceError:
    return ServiceError("ValidationError", message)


def model_error(status: int, body: bytes) -> ServiceError:
    """The container's own error, wrapped. The status is 0 if it gave no whole answer."""
    text = body.decode(errors="replace")
    is_clients = 400 <= status < 500
    return ServiceError(
        "ModelError",
        f"Received {'client' if is_clients else 'server'} error ({status}) from primary "
        f'with message "{text[:2048]}".',
        ErrorCode="CLIENT_ERROR_FROM_MODEL" if is_clients else "INTERNAL_FAILURE_FROM_MODEL",
        OriginalStatusCode=status,
        OriginalMessage=text,
        LogStreamArn="arn:aws:logs:local:000000000000:log-group:/aws/sagemaker/Endpoints/local",
    )


CONTENT_TYPE = "application/vnd.amazon.eventstream"

_STRING = 7  # The type of a header's value.


def payload_part(data: bytes) -> bytes:
    return _message("event", "PayloadPart", "application/octet-stream", data)


def stream_error(code: str, message: str) -> bytes:
    body = json.dumps({"ErrorCode": code, "Message": message}).encode()
    return _message("exception", "ModelStreamError", "application/json", body)


def _message(kind: str, name: str, content_type: str, payload: bytes) -> bytes:
    fields = {":message-type": kind, f":{kind}-type": name, ":content-type": content_type}
    headers = b"".join(
        bytes([len(key)]) + key.encode() + struct.pack(">BH", _STRING, len(value)) + value.encode()
        for key, value in fields.items()
    )
    # The total counts both lengths and both checksums.
    lengths = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    return _checksummed(_checksummed(lengths) + headers + payload)


def _checksummed(data: bytes) -> bytes:
    return data + struct.pack(">I", zlib.crc32(data))
