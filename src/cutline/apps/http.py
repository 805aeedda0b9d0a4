"""Access control, error responses and startup, shared by `cutline serve` and `cutline rate serve`.

Every error response is JSON in OpenAI's format: `{"error": {"message": ..., "type": ...}}`.
"""

import asyncio
import ipaddress
import json
import logging
import mimetypes
import os
import secrets
import socket
import time
from base64 import b64decode
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from cutline.errors import CutlineError, ImageError

try:  # Import every package of the `web` extra, since some may be installed as other dependencies.
    import cryptography  # noqa: F401
    import prometheus_client  # noqa: F401
    import python_multipart  # noqa: F401
    import uvicorn
    from fastapi import FastAPI, Request, Response
    from fastapi.exceptions import RequestValidationError
    from starlette.datastructures import Headers, MutableHeaders
    from starlette.exceptions import HTTPException
    from starlette.requests import ClientDisconnect
    from starlette.types import ASGIApp, Message, Receive, Scope, Send
except ImportError as error:
    raise CutlineError("this command requires the web extra: pip install 'cutline[web]'") from error

log = logging.getLogger(__name__)

_SECURITY_HEADERS = {
    "Cache-Control": "no-cache",
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self' blob: data:; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}

# In seconds.
READ_TIMEOUT = 60
"""For the next chunk of a request body."""
UPLOAD_TIMEOUT = 600
"""For a whole request body. Otherwise a slow client could hold a queue slot indefinitely."""
SHUTDOWN_TIMEOUT = 20
"""For accepted requests after SIGTERM or Ctrl-C. Those that are still unfinished get status 503."""


@dataclass(frozen=True)
class AccessPolicy:
    """The address that a server listens on, and the checks of each request's Host, Origin and API key."""

    host: str = "127.0.0.1"
    api_key: str | None = None
    """Sent as a bearer token, or by a browser as the password of HTTP Basic authentication."""
    names: Sequence[str] = ()
    """Additional allowed host names, such as a reverse proxy's public name."""

    def __post_init__(self) -> None:
        if not self.api_key and (self.names or not _is_loopback(self.host)):
            exposed_address = ", ".join(self.names) or self.host or "every address"
            raise CutlineError(
                f"other machines could reach {exposed_address}, so the server requires an API key. "
                "Pass `api_key`, or set CUTLINE_API_KEY for the command."
            )

    def is_allowed_host(self, host: str) -> bool:
        """Check the Host header. Rejecting unknown names prevents DNS rebinding."""
        name = _strip_port(host)
        if _is_loopback(name) or name in map(_strip_port, self.names):
            return True
        if _is_loopback(self.host):
            return False
        server_names = (self.host.lower(), socket.gethostname().lower())
        return name in server_names or _parse_ip_address(name) is not None

    def is_trusted_origin(self, origin: str, host: str) -> bool:
        """Allow same-origin requests, and those from `names`, since a proxy may rewrite the Host header."""
        origin_host = origin.partition("://")[2].lower()
        return origin_host == host.lower() or origin_host in map(str.lower, self.names)

    def is_authorized(self, authorization: str) -> bool:
        """Check the Authorization header. Without an `api_key`, every request is authorized."""
        scheme, _, token = authorization.partition(" ")
        provided_key = token.strip().encode("latin-1")
        if scheme.lower() == "basic":
            with suppress(ValueError):
                provided_key = b64decode(provided_key).partition(b":")[2]
        return not self.api_key or secrets.compare_digest(provided_key, os.fsencode(self.api_key))


def create_secured_app(
    access_policy: AccessPolicy, max_body_bytes: int = 1_000_000, **fastapi_options: Any
) -> FastAPI:
    """Return an app without routes that enforces `access_policy` and `max_body_bytes`.

    The path /health requires no API key. The content security policy allows only the scripts and style
    sheets that the app serves as files. A `CutlineError` becomes a response with status 400.
    """
    # Windows may map .js to text/plain, which browsers refuse to execute.
    mimetypes.add_type("text/javascript", ".js")
    app = FastAPI(
        docs_url=None,  # Swagger UI and ReDoc load their scripts from a CDN.
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers=dict.fromkeys(
            (HTTPException, RequestValidationError, ClientDisconnect, CutlineError, Exception), _handle_error
        ),
        **fastapi_options,
    )
    app.add_middleware(_SecurityMiddleware, access_policy=access_policy, max_body_bytes=max_body_bytes)
    return app


def create_listener(host: str, port: int) -> socket.socket:
    """Return a listening socket. Call it before slow startup work, to fail early. Port 0 is any free port."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0].lower()
        raise CutlineError(
            f"cannot listen on {host}, port {port}: {reason}. Choose another `port` or `host`."
        ) from error
    # Nagle's algorithm would delay each response by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


def get_listener_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def create_server(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app, log_level="warning", ws="none", server_header=False, timeout_graceful_shutdown=SHUTDOWN_TIMEOUT
    )
    return uvicorn.Server(config)


def run_server(app: ASGIApp, listener: socket.socket) -> None:
    """Serve until Ctrl-C or SIGTERM, then wait up to `SHUTDOWN_TIMEOUT` for accepted requests."""
    log.info("Open %s in a browser. Ctrl-C stops the server.", get_listener_url(listener))
    with suppress(KeyboardInterrupt):
        create_server(app).run([listener])


def create_error_response(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    default_type = "server_error" if status >= 500 else "invalid_request_error"
    error_type = _ERROR_TYPES.get(status, default_type)
    error = {"message": message, "type": error_type, "param": None, "code": None}
    return Response(json.dumps({"error": error}), status, headers, "application/json")


async def _handle_error(_: Request, error: Exception) -> Response:
    match error:
        case HTTPException():
            return create_error_response(error.status_code, error.detail, error.headers)
        case RequestValidationError():  # FastAPI's default response echoes the input, including images.
            first_error = error.errors()[0]
            field_path = ".".join(map(str, first_error["loc"])) or "body"
            return create_error_response(400, f"{field_path}: {first_error['msg']}")
        case ClientDisconnect():
            return create_error_response(499, "the client disconnected")
        case ImageError():
            return create_error_response(422, error.reason)
        case CutlineError():
            return create_error_response(400, str(error))
    return create_error_response(500, "internal server error. See the server's log.")


class _SecurityMiddleware:
    def __init__(self, app: ASGIApp, access_policy: AccessPolicy, max_body_bytes: int) -> None:
        self._app = app
        self._access_policy = access_policy
        self._max_body_bytes = max_body_bytes
        self._too_large_message = f"the request is larger than the limit of {max_body_bytes / 1e6:g} MB"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        received_byte_count = 0
        has_more_body = True
        response_started = False
        upload_deadline = time.monotonic() + UPLOAD_TIMEOUT

        async def receive_with_limits() -> Message:
            nonlocal received_byte_count, has_more_body
            timeout = min(READ_TIMEOUT, upload_deadline - time.monotonic())
            try:
                async with asyncio.timeout(timeout if has_more_body else None):
                    message = await receive()
            except TimeoutError:
                raise HTTPException(
                    408,
                    f"the request body must arrive within {UPLOAD_TIMEOUT} seconds, "
                    f"with no pause of {READ_TIMEOUT} seconds",
                ) from None
            received_byte_count += len(message.get("body", b""))
            has_more_body = message.get("more_body", False)
            if received_byte_count > self._max_body_bytes:
                raise HTTPException(413, self._too_large_message)
            return message

        async def send_with_security_headers(message: Message) -> None:
            nonlocal response_started
            if message["type"] == "http.response.start":
                response_started = True
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        app = self._check_request(Headers(scope=scope), scope["path"]) or self._app
        try:
            return await app(scope, receive_with_limits, send_with_security_headers)
        except asyncio.CancelledError:  # uvicorn cancels unfinished requests after `SHUTDOWN_TIMEOUT`.
            if response_started:
                raise
            response = create_error_response(503, "the server is shutting down")
            return await response(scope, receive, send_with_security_headers)

    def _check_request(self, headers: Headers, path: str) -> Response | None:
        """Return an error response, or None if the request is allowed."""
        host = headers.get("host", "")
        if not self._access_policy.is_allowed_host(host):
            return create_error_response(403, f"the host name {host!r} is not allowed. See --allow-host.")
        if "origin" in headers and not self._access_policy.is_trusted_origin(headers["origin"], host):
            return create_error_response(403, "cross-origin requests are not allowed")
        if path != "/health" and not self._access_policy.is_authorized(headers.get("authorization", "")):
            return create_error_response(
                401,
                "the API key is missing or invalid. In a browser, it is the password, with any username.",
                {"WWW-Authenticate": 'Basic realm="Cutline", charset="UTF-8"'},
            )
        if int(headers.get("content-length", 0)) > self._max_body_bytes:
            return create_error_response(413, self._too_large_message)
        return None


def _strip_port(host: str) -> str:
    name, colon, port = host.lower().rpartition(":")
    if not (colon and port.isdigit()):
        name = host.lower()
    return name.strip("[]")


def _parse_ip_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError):
        return ipaddress.ip_address(name)
    return None


def _is_loopback(name: str) -> bool:
    address = _parse_ip_address(name)
    return address.is_loopback if address else name.lower() == "localhost"
