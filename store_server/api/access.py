"""Who may use the store."""

import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from store_server.api.errors import error_response
from store_server.protocol.errors import UnauthorizedError

_PUBLIC_PATHS = {"/healthz", "/docs", "/openapi.json"}


class AccessControl:
    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app = app
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if (
            scope["type"] == "http"
            and scope["path"] not in _PUBLIC_PATHS
            and (why := self._refusal(Headers(scope=scope)))
        ):
            app = error_response(UnauthorizedError(why), {"WWW-Authenticate": "Bearer"})
        await app(scope, receive, send)

    def _refusal(self, headers: Headers) -> str | None:
        if self._token:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(given.encode(), self._token.encode()):
                return "this store needs its token: set SPILLWAY_TOKEN, or send 'Authorization: Bearer <token>'"
        elif "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host"):
            return "a store without a token takes no requests from other sites' pages"
        return None
