"""SageMaker's stateful sessions, as they appear in headers and bodies."""

import json
import time

from sageserve.errors import BadRequest
from sageserve.server.gateway.exchange import JSON, Exchange
from sageserve.server.pool.pool import Pool
from sageserve.server.pool.sessions import Session

_PREFIX = b"x-amzn-sagemaker-"
_NEW, _CLOSE = "NEW_SESSION", "CLOSE"
_MAX_COMMAND = 1024  # A body of more bytes is no command, and is not parsed here.


def submit(pool: Pool, exchange: Exchange) -> None:
    """Open or close a session, or else pass the request on, in its session if it has one."""
    id, command = _session_header(exchange), _command(exchange.body.data)
    if command == _NEW:
        session = pool.open_session()
        body = json.dumps({"sessionId": session.id, "expires": _expiry(session)})
        exchange.respond(200, JSON + _new_session_headers(session), body.encode())
    elif command == _CLOSE:
        if id in (None, _NEW):
            raise BadRequest("To close a session, name it in X-Amzn-SageMaker-Session-Id.")
        session = pool.find_session(id)
        pool.close_session(session)
        lines = b"%s%sclosed-session-id: %s\r\n" % (JSON, _PREFIX, session.id.encode())
        exchange.respond(200, lines, json.dumps({"closedSessionId": session.id}).encode())
    elif id == _NEW:
        _open_with(pool, exchange)
    else:
        pool.submit(exchange, pool.find_session(id) if id else None)


def _open_with(pool: Pool, exchange: Exchange) -> None:
    """Run a request in a new session, and close the session again if the request fails.

    SageMaker drops the headers of a failed reply, so nobody would learn that session's id.
    """
    session = pool.open_session()

    def on_done(status: int, seconds: float) -> None:
        pool.stats.count(status, seconds)
        if (exchange.stream_status or status) >= 300:
            pool.close_session(session)

    exchange.assign_to(pool.name, pool.capabilities, on_done)
    exchange.send_on_success(_new_session_headers(session))
    pool.submit(exchange, session)


def _session_header(exchange: Exchange) -> str | None:
    values = (value for name, value in exchange.headers if name.lower() == _PREFIX + b"session-id")
    # Clients often send back all of X-Amzn-SageMaker-New-Session-Id.
    return next(values, b"").partition(b";")[0].strip().decode("latin-1") or None


def _command(body: bytes) -> str | None:
    """Return NEW_SESSION or CLOSE if the body is that command, and None for a plain request."""
    try:
        fields = json.loads(body) if len(body) <= _MAX_COMMAND else None
    except (ValueError, RecursionError):
        return None
    if not isinstance(fields, dict) or "requestType" not in fields:
        return None
    is_known, is_alone = fields["requestType"] in (_NEW, _CLOSE), len(fields) == 1
    if is_known and not is_alone:
        raise BadRequest(
            f'A body with "requestType": "{fields["requestType"]}" can have no other key. To open '
            f"a session and run a request in it, send {_NEW} as the session's id."
        )
    if is_alone and not is_known:
        raise BadRequest(f'"requestType" must be "{_NEW}" or "{_CLOSE}".')
    return str(fields["requestType"]) if is_known else None


def _expiry(session: Session) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(session.expires_at))


def _new_session_headers(session: Session) -> bytes:
    """Return both headers that name a new session, since AWS's containers differ on which."""
    value = f"{session.id}; Expires={_expiry(session)}".encode()
    return b"%snew-session-id: %s\r\n%ssession-id: %s\r\n" % (_PREFIX, value, _PREFIX, value)
