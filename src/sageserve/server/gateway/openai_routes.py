"""What the gateway itself answers below /v1: the list of models, and why a route is missing."""

from typing import Any

from sageserve.errors import NotFound, is_openai_path
from sageserve.protocol import frames
from sageserve.server.endpoints.model import ServedModel

_NEEDS = {
    frames.EMBEDDINGS: "a Hugging Face model that gives one vector for each text",
    frames.RERANK: "a Hugging Face classifier with one label",
    **dict.fromkeys(
        (frames.CHAT, frames.COMPLETIONS),
        "a Hugging Face model for text-generation, transformers 4.56 or later",
    ),
}


def routes_of(model: ServedModel) -> list[str]:
    """Return the /v1 routes that the model's workers serve."""
    return [route for route in model.pool.capabilities.routes if is_openai_path(route)]


def describe(model: ServedModel, id: str) -> dict[str, Any]:
    """Answer /v1/models/<id>, or /v1/models if the id is empty."""
    name, created = model.public_name, int(model.created_at)
    entry = {"id": name, "object": "model", "created": created, "owned_by": "sageserve"}
    if not id:
        return {"object": "list", "data": [entry]}
    if id != name:
        raise NotFound(f"There is no model {id!r}. This endpoint serves {name!r}.")
    return entry


def no_route(path: bytes, model: ServedModel, has_stock_worker: bool) -> NotFound:
    """Explain why the model lacks this route, and name the routes that it has."""
    route, routes = path.decode(errors="replace"), routes_of(model)
    if has_stock_worker:
        reason = "With SAGESERVE_STOCK_WORKER, no model has /v1 routes. "
    elif route in _NEEDS:
        reason = f"It needs {_NEEDS[route]}, and no script that reads or writes the bodies. "
    else:
        reason = "" if routes else "This model has no /v1 routes. "
    choices = " or ".join([*routes, frames.INVOCATIONS])
    return NotFound(f"There is no route {route}. {reason}Use POST {choices}.")
