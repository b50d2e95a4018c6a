"""Running the store as a process."""

import gc
import ipaddress
import logging
import os
import shutil
import signal
import socket
import ssl
import sys
import threading
import time

import uvicorn

from spillway.protocol.errors import InvalidInputError, UnavailableError
from store_server.api.access import Access
from store_server.api.app import create_app
from store_server.connections import MakingRoom, raise_file_limit
from store_server.settings import Serve
from store_server.storage.data_directory import DataDirectory

_SHUTDOWN_SECONDS = 3
_KEEP_ALIVE_SECONDS = 600  # longer than a compilation, so that a trainer's connections are still there after one


def serve(options: Serve, *, parent: int | None = None, temporary: bool = False) -> None:
    """Run until a signal comes or, if given, the `parent` process ends. A temporary directory is then removed."""
    logging.basicConfig(format="%(asctime)s %(levelname)s spillway-store: %(message)s", datefmt="%Y-%m-%dT%H:%M:%S%z")
    logging.getLogger("store_server").setLevel(options.log_level.upper())
    token, read_token = (os.environ.get(name, "").strip() for name in ("SPILLWAY_TOKEN", "SPILLWAY_READ_TOKEN"))
    access, limits = Access(token, read_token, any_host_name=options.allow_no_token), options.limits
    _check_tls(options)
    raise_file_limit()
    gc.freeze()  # what the imports made lasts for good, and searching it for cycles would stall requests and the exit
    listener = _listen(options, token)
    directory = DataDirectory(
        options.data,
        cache_bytes=limits.cache_bytes,
        hold_seconds=limits.hold_seconds,
        quota_bytes=limits.quota_bytes,
        min_free_bytes=limits.min_free_bytes,
    )
    config = uvicorn.Config(
        create_app(directory, limits, access),
        http=MakingRoom,
        ssl_certfile=options.ssl_certfile,
        ssl_keyfile=options.ssl_keyfile,
        log_config=None,  # so that its messages take the format above
        log_level="error" if options.log_level == "error" else "warning",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    server = uvicorn.Server(config)
    # After shutting down, uvicorn raises the signal again. Ending by exception lets the clean-up below run.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(0))
    if parent is not None:
        threading.Thread(target=_stop_with, args=(parent, server), daemon=True).start()
    try:
        host, port = listener.getsockname()[:2]
        scheme = "https" if options.ssl_certfile else "http"
        print(f"Serving {directory.path} at {scheme}://{f'[{host}]' if ':' in host else host}:{port}", flush=True)
        server.run([listener])
    finally:
        if temporary:
            shutil.rmtree(directory.path, ignore_errors=True)


def _check_tls(options: Serve) -> None:
    if options.ssl_certfile is None and options.ssl_keyfile is not None:
        raise InvalidInputError("--ssl-keyfile needs --ssl-certfile")
    if options.ssl_certfile is not None:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(options.ssl_certfile, options.ssl_keyfile)
        except OSError as error:
            raise InvalidInputError(f"--ssl-certfile and --ssl-keyfile are not a PEM pair: {error}") from None


def _listen(options: Serve, token: str) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)[0]
        if not (token or options.allow_no_token or ipaddress.ip_address(address[0]).is_loopback):
            raise InvalidInputError(
                f"anyone who can reach {options.host} could read and delete the data; "
                "set SPILLWAY_TOKEN, or pass --allow-no-token"
            )
        return socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        raise UnavailableError(f"cannot listen on {options.host}:{options.port}: {error.strerror}") from None


def _stop_with(parent: int, server: uvicorn.Server) -> None:
    # Polling, because it also notices SIGKILL, and no forked sibling can keep it waiting as with a pipe.
    while os.getppid() == parent:
        time.sleep(0.1)
    server.should_exit = True
