"""Errors and event streams in the wire formats of SageMaker's runtime, as boto3 reads them."""

import json
import struct
import zlib

from aiohttp import web

EVENT_STREAM = "application/vnd.amazon.eventstream"

_STRING = 7  # In an event, the type of a header's value.
_STATUSES = {
    "ValidationError": 400,
    "ModelError": 424,
    "ModelNotReadyException": 429,
    "ServiceUnavailable": 503,
}


class ServiceError(Exception):
    """An error of the runtime API. boto3 raises the exception type that `code` names."""

    def __init__(self, code: str, message: str, **fields: object) -> None:
        super().__init__(message)
        self._code = code
        self._body = {"Message": message, **fields}

    def response(self) -> web.Response:
        headers = {"x-amzn-ErrorType": self._code}
        return web.json_response(self._body, status=_STATUSES[self._code], headers=headers)


def validation_error(message: str) -> ServiceError:
    return ServiceError("ValidationError", message)


def model_error(status: int, body: bytes) -> ServiceError:
    """Wrap the container's error reply. The status is 0 if no whole reply came."""
    text = body.decode(errors="replace")
    is_4xx = 400 <= status < 500
    return ServiceError(
        "ModelError",
        f"Received {'client' if is_4xx else 'server'} error ({status}) from primary "
        f'with message "{text[:2048]}".',
        ErrorCode="CLIENT_ERROR_FROM_MODEL" if is_4xx else "INTERNAL_FAILURE_FROM_MODEL",
        OriginalStatusCode=status,
        OriginalMessage=text,
        LogStreamArn="arn:aws:logs:local:000000000000:log-group:/aws/sagemaker/Endpoints/local",
    )


def payload_part(data: bytes) -> bytes:
    return _encode_event("event", "PayloadPart", "application/octet-stream", data)


def stream_error(code: str, message: str) -> bytes:
    body = json.dumps({"ErrorCode": code, "Message": message}).encode()
    return _encode_event("exception", "ModelStreamError", "application/json", body)


def _encode_event(kind: str, name: str, content_type: str, payload: bytes) -> bytes:
    """Frame one message of an event stream. botocore can read this format, but not write it."""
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
