"""An HTTP proxy on loopback that misbehaves on request, in front of a real store."""

import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Proxy:
    """`fault(method, path)` runs before each request is passed on. It may block, and may name what goes wrong."""

    def __init__(self, server):
        self.fault = lambda method, path: None
        self.requests = []
        self.connections = 0
        proxy = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def setup(self):
                super().setup()
                proxy.connections += 1

            def relay(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                proxy.requests.append((self.command, self.path))
                fault = proxy.fault(self.command, self.path)
                if fault == "drop request":
                    self.close_connection = True
                    return
                if fault == "busy":
                    self.reply(503, b"try later")
                    return
                upstream = http.client.HTTPConnection("127.0.0.1", server.port)
                body = flip(body) if fault == "flip request" else body
                try:
                    upstream.request(self.command, self.path, body, self.headers)
                    response = upstream.getresponse()
                    content = response.read()
                except (OSError, http.client.HTTPException):  # the store is down
                    fault = "drop reply"
                upstream.close()
                if fault == "withhold reply":
                    self.rfile.read()  # until the client gives up
                if fault in ("drop reply", "withhold reply"):
                    self.close_connection = True
                else:
                    self.reply(
                        response.status, flip(content) if fault == "flip reply" else content, fault == "cut reply"
                    )

            def reply(self, status, content, cut=False):
                self.send_response(status)
                self.send_header("Content-Length", str(len(content)))
                self.end_headers()
                self.wfile.write(content[: len(content) // 2] if cut else content)
                self.close_connection = cut

            do_GET = do_POST = do_PUT = do_DELETE = relay  # noqa: N815

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def fail(self, route, *faults):
        """The next requests to `route` meet these faults, in turn. Gives the list of those still to come."""
        remaining = list(faults)
        self.fault = lambda method, path: remaining.pop(0) if route in path and remaining else None
        return remaining

    def close(self):
        self._server.shutdown()
        self._server.server_close()


def flip(content):
    changed = bytearray(content)
    changed[len(changed) * 3 // 4] ^= 1
    return bytes(changed)
