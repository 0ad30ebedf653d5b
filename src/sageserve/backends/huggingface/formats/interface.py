"""The interface of a format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from sageserve.backends.huggingface.generation.choice import Delta
from sageserve.backends.huggingface.runner import RawInput
from sageserve.backends.huggingface.tasks.interface import Task
from sageserve.backends.huggingface.tasks.parameters import ANYTHING, TEXT, ParameterType, unused
from sageserve.errors import BadRequest
from sageserve.protocol.frames import INVOCATIONS

# Clients of hosted services send these keys with any request. Only `model` is repeated in a reply.
CLIENT_KEYS: Mapping[str, ParameterType] = {
    "model": TEXT,
    **dict.fromkeys(("user", "id"), unused(ANYTHING._replace(takes_null=False))),
}
# LiteLLM leaves this option of its own, which points it at a server, among a model's parameters.
LITELLM_ADDRESS = "sagemaker_base_url"


class Record(NamedTuple):
    """A body, or one record of JSON Lines, divided into inputs."""

    entries: list[RawInput]
    reply: Callable[[list[Any], int], Any]  # This gets the answers and the count of input tokens.
    # For a stream, this turns the text into events. Its second argument gives the whole reply.
    stream: Callable[[Iterator[Delta], Callable[[], Any]], Iterator[Any]] | None = None
    # The framing wraps the events, and may fix the stream's media type.
    framing: Callable[[Iterator[Any]], Iterator[Any]] = iter


class BodyFormat(ABC):
    """One shape of request and reply. /invocations takes them all, and tells them by their keys."""

    route = INVOCATIONS  # Every body that comes to this route has this format.
    unsupported_reason: str | None = None  # Set if the model cannot answer in this format.
    has_route = False  # Whether the route exists even then, to give callers that reason.

    @abstractmethod
    def recognizes(self, data: Any) -> bool:
        """Whether a body has this format."""

    @abstractmethod
    def read(self, data: Any, place: str) -> Record:
        """Divide a body into inputs with checked parameters. Their refusals begin with `place`."""

    def example(self) -> dict[str, Any] | None:
        """Return a request that shows the model's use better than its task's example does."""
        return None


def given_keys(data: Any) -> dict[str, Any]:
    """Return a body's keys and values without those that are null, which clients send for unset."""
    pairs = data.items() if isinstance(data, dict) else ()
    return {key: value for key, value in pairs if value is not None}


def has_toolkits_input(keys: Collection[str], task: Task) -> bool:
    """Whether a body with these keys names an input as the toolkit's format does."""
    return any(key in keys for key in ("inputs", *task.parts))


def nonempty_list(value: Any, name: str, example: str) -> list[Any]:
    if not (isinstance(value, list) and value):
        raise BadRequest(f"{name} is {value!r:.100}, but it must be a list such as {example}.")
    return value


def is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(each) is int for each in value)
