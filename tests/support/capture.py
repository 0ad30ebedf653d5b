"""Lines of SageMaker's data capture."""

import base64
import io
import json

import numpy as np

JSON, CSV, NPY = "application/json", "text/csv", "application/x-npy"


def npy(value, dtype=None):
    file = io.BytesIO()
    np.save(file, np.asarray(value, dtype))
    return file.getvalue()


def side(media_type, body, mode):
    if isinstance(body, bytes):
        data, encoding = base64.b64encode(body).decode(), "BASE64"
    else:
        data = body if isinstance(body, str) else json.dumps(body)
        encoding = "CSV" if media_type.startswith(CSV) else "JSON"
    return {"observedContentType": media_type, "mode": mode, "data": data, "encoding": encoding}


def event(name, request, reply, sent=JSON, got=JSON, **metadata):
    captured = {"endpointInput": side(sent, request, "INPUT")}
    if reply is not None:
        captured["endpointOutput"] = side(got, reply, "OUTPUT")
    metadata = {"eventId": name, "inferenceTime": "2026-01-01T00:00:00Z", **metadata}
    return json.dumps({"captureData": captured, "eventMetadata": metadata}) + "\n"
