"""The routes on the public port: SageMaker's container contract, and a model's own /v1 routes."""

import asyncio
import base64
import json
import re
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import parse_qs, unquote_to_bytes

from sageserve.config.model import MODEL_NAME, ModelConfig
from sageserve.config.settings import MIB, Settings
from sageserve.errors import BadRequest, MethodNotAllowed, NotFound, Unavailable, UpgradeRequired
from sageserve.protocol import frames
from sageserve.server.endpoints.base import BaseEndpoint
from sageserve.server.endpoints.model import ServedModel
from sageserve.server.endpoints.multi import MultiModel
from sageserve.server.gateway import openai_routes, sessions
from sageserve.server.gateway.body import BodyLimits
from sageserve.server.gateway.exchange import Exchange
from sageserve.server.pool.pool import Pool

if TYPE_CHECKING:  # wsproto is imported with the first WebSocket.
    from sageserve.server.gateway.websocket import WebSocket


_WEBSOCKET = frames.WEBSOCKET.encode()
_INVOKE = re.compile(rb"/models/([^/]*)/invoke")
_PAGE_SIZE = 100  # Models in one answer to GET /models.
_MAX_NAME = 2048  # Bytes of a model's name.
_USUAL_PAYLOAD_MB = 6
_MAX_IN_FLIGHT_MB = 100  # SageMaker's limit on payload times concurrency.


class Routes:
    """Passes each invocation to its model's pool, and answers all other requests itself."""

    def __init__(self, settings: Settings, limits: BodyLimits, endpoint: BaseEndpoint) -> None:
        self._settings = settings
        self._limits = limits
        self._endpoint = endpoint
        self._multi = endpoint if isinstance(endpoint, MultiModel) else None
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_paused = False
        self._paused_pools: set[Pool] = set()

    def check_before_body(self, exchange: Exchange, size: int) -> None:
        """Raise if a request can be refused before its body of `size` bytes is read."""
        pool = self._pool(exchange)
        self._limits.check(size)
        if pool:
            pool.check_room()

    def handle(self, exchange: Exchange) -> None:
        """Answer a whole request, now or later, or raise."""
        if pool := self._pool(exchange):
            if self._settings.sessions:
                sessions.submit(pool, exchange)
            else:
                pool.submit(exchange)
            return
        path, _, query = exchange.url.partition(b"?")
        if path == _WEBSOCKET and not self._multi and _has_stream_fn(self._model(MODEL_NAME)):
            self._open_websocket(exchange)
            return
        actions = self._actions(exchange, path, query)
        if not actions:
            raise NotFound(f"There is no route {path.decode(errors='replace')}.")
        action = actions.get(b"GET" if exchange.method == b"HEAD" else exchange.method)
        if not action:
            raise MethodNotAllowed(*actions)
        if isinstance(work := action(), Coroutine):
            # The work goes on if the caller hangs up, so that no load is left half done.
            task = asyncio.create_task(_answering_failures(exchange, work))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    def upgrade(self, exchange: Exchange) -> "WebSocket | None":
        """Return the WebSocket that replaces a request for an upgrade, or None to decline.

        SageMaker lets a caller aim an upgrade at any path, so all paths but one decline.
        """
        model = None if self._multi else self._endpoint.models.get(MODEL_NAME)
        if exchange.url.partition(b"?")[0] != _WEBSOCKET or not (model and _has_stream_fn(model)):
            return None
        from sageserve.server.gateway.websocket import WebSocket

        return WebSocket(exchange, self._limits.each)

    def pause(self, is_paused: bool) -> None:
        """Refuse invocations and hold back the queued ones, or let both go on again."""
        self._is_paused = is_paused
        self._paused_pools |= {model.pool for model in self._endpoint.models.values()}
        for pool in self._paused_pools:  # A model may be unloading by now, and still has to drain.
            pool.pause(is_paused)
        if not is_paused:
            self._paused_pools.clear()

    def _open_websocket(self, exchange: Exchange) -> None:
        if exchange.method != b"GET" or not exchange.is_websocket:
            raise UpgradeRequired("This route is a WebSocket. For plain HTTP, use /invocations.")
        pool = self._model(MODEL_NAME).pool
        exchange.assign_to(pool.name, pool.capabilities, pool.stats.count_connection)
        cast("WebSocket", exchange).check_handshake()
        pool.submit(exchange)

    def _pool(self, exchange: Exchange) -> Pool | None:
        """Return an invocation's pool, or raise if it is refused. Other requests get None."""
        path = exchange.url.partition(b"?")[0]
        if self._multi is None and path == b"/invocations":
            name = MODEL_NAME
        elif self._multi and (invoke := _INVOKE.fullmatch(path)):
            name = _name(invoke[1])
        elif route := self._openai_route(path):
            name = MODEL_NAME
            exchange.route_to(route)
        else:
            return None
        if exchange.method != b"POST":
            raise MethodNotAllowed(b"POST")
        pool = self._model(name).pool
        exchange.assign_to(pool.name, pool.capabilities, pool.stats.count)
        if self._is_paused:
            raise Unavailable(
                "Too many large replies are waiting to be read. Try again shortly.",
                limit="memory for replies",
            )
        if not self._limits.descriptors.make_room():
            exchange.close_after_reply()
            raise Unavailable(
                "Too many callers are connected. Try again, or raise `ulimit -n`.",
                limit="ulimit -n",
            )
        return pool

    def _openai_route(self, path: bytes) -> str | None:
        """Return the path as a route of the worker, if it is one of the model's /v1 routes."""
        if self._multi or not path.startswith(b"/v1/"):
            return None
        route = path.decode("latin-1")
        return route if route in self._model(MODEL_NAME).pool.capabilities.routes else None

    def _model(self, name: str) -> ServedModel:
        """Return a loaded model. Any other is 503 during the start or a stop, and else 404."""
        model = self._endpoint.models.get(name)
        if model is None:
            self._endpoint.check_health()
            raise NotFound(f"The model {name!r} is not loaded. Load it with POST /models.")
        return model

    def _actions(
        self, exchange: Exchange, path: bytes, query: bytes
    ) -> dict[bytes, Callable[[], object]]:
        """Return what a path does for each HTTP method that it allows."""
        reply, multi = exchange.respond_json, self._multi
        match path.split(b"/")[1:]:
            case [b"ping"]:
                return dict.fromkeys((b"GET", b"POST"), lambda: self._ping(exchange))
            case [b"metrics"]:
                return {b"GET": lambda: self._metrics(exchange)}
            case [b"execution-parameters"] if not multi:
                config = self._model(MODEL_NAME).pool.config
                return {b"GET": lambda: reply(execution_parameters(self._settings, config))}
            case [b"invocations"]:
                raise NotFound("This is a multi-model endpoint. Use POST /models/<name>/invoke.")
            case [b"v1", *_] if multi:
                raise NotFound(
                    "A multi-model endpoint has no /v1 routes. "
                    "Send the same body to POST /models/<name>/invoke."
                )
            case [b"v1", *rest]:
                model = self._model(MODEL_NAME)
                if rest[:1] != [b"models"] or not openai_routes.routes_of(model):
                    raise openai_routes.no_route(path, model, self._settings.stock_worker)
                id = _name(b"/".join(rest[1:]))  # A Hub id has a slash, quoted or not.
                return {b"GET": lambda: reply(openai_routes.describe(model, id))}
            case [b"models"] if multi:
                return {
                    b"GET": lambda: reply(self._page(query)),
                    b"POST": lambda: self._load(multi, exchange),
                }
            case [b"models", name] if multi:
                return {
                    b"GET": lambda: reply(self._describe(_name(name))),
                    b"DELETE": lambda: self._unload(multi, exchange, _name(name)),
                }
        return {}

    def _ping(self, exchange: Exchange) -> None:
        self._endpoint.check_health()
        exchange.respond_json({"status": "Healthy"})

    async def _metrics(self, exchange: Exchange) -> None:
        from sageserve.server.gateway import metrics  # prometheus_client would slow the start.

        exchange.respond(200, metrics.CONTENT_TYPE, await metrics.render(self._endpoint))

    def _describe(self, name: str) -> dict[str, str]:
        return {"modelName": name, "modelUrl": self._model(name).url}

    def _page(self, query: bytes) -> dict[str, Any]:
        """List a page of models.

        The token is the last name listed, so loads and unloads between pages skip no model.
        """
        token = parse_qs(query.decode("latin-1")).get("next_page_token", [""])[0]
        try:
            after = base64.b16decode(token).decode()
        except ValueError:
            raise BadRequest("next_page_token must be the nextPageToken of a page.") from None
        names = sorted(name for name in self._endpoint.models if name > after)
        page: dict[str, Any] = {"models": [self._describe(name) for name in names[:_PAGE_SIZE]]}
        if len(names) > _PAGE_SIZE:
            page["nextPageToken"] = base64.b16encode(names[_PAGE_SIZE - 1].encode()).decode()
        return page

    async def _load(self, multi: MultiModel, exchange: Exchange) -> None:
        try:
            request = json.loads(exchange.body.data)
            name, url = request["model_name"], request["url"]
            if not 0 < len(name.encode()) <= _MAX_NAME or b"\0" in url.encode():
                raise ValueError
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise BadRequest(
                f'The body must be JSON with the texts "model_name" (1 to {_MAX_NAME} bytes) '
                'and "url" (the model\'s folder).'
            ) from None
        await multi.load(name, url)
        exchange.respond_json({"status": f"The model {name!r} is loaded."})

    async def _unload(self, multi: MultiModel, exchange: Exchange, name: str) -> None:
        await multi.unload(name)
        exchange.respond_json({"status": f"The model {name!r} is unloaded."})


def execution_parameters(settings: Settings, config: ModelConfig) -> dict[str, int | str]:
    """Tell batch transform what to send: the job's own values, or enough to busy every worker."""
    concurrency, payload = settings.max_concurrent_transforms, settings.max_payload_mb
    if payload is None:
        fitting = min(settings.max_request_size // MIB, _MAX_IN_FLIGHT_MB // (concurrency or 1))
        payload = max(1, min(_USUAL_PAYLOAD_MB, fitting))
    if not concurrency:
        busy = config.max_workers * config.slots
        concurrency = max(1, min(busy, _MAX_IN_FLIGHT_MB // (payload or 1)))
    # The service and the SDK's local mode spell strategies differently, and each refuses the
    # other's. Both default to many records a request, so only the job's own value is repeated.
    strategy = {"BatchStrategy": settings.batch_strategy} if settings.batch_strategy else {}
    return {"MaxConcurrentTransforms": concurrency, "MaxPayloadInMB": payload, **strategy}


def _has_stream_fn(model: ServedModel) -> bool:
    return frames.WEBSOCKET in model.pool.capabilities.routes


def _name(segment: bytes) -> str:
    """Decode a model's name, which is percent-encoded in a path."""
    return unquote_to_bytes(segment).decode(errors="replace")


async def _answering_failures(exchange: Exchange, work: Coroutine[Any, Any, None]) -> None:
    try:
        await work
    except Exception as error:
        exchange.fail(error)
