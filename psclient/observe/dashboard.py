"""The read-only web server behind `Client.dashboard`."""

from __future__ import annotations

import contextlib
import http.server
import importlib.resources
import json
import secrets
import socket
import socketserver
import threading
import urllib.parse
from collections.abc import Generator
from typing import Any

import prometheus_client

from psclient import background
from psclient.cluster import network
from psclient.cluster.gate import tokens
from psclient.cluster.spec import join_address
from psclient.observe.metrics import StatusCollector
from psclient.observe.monitor import Monitor
from psclient.observe.page_data import PageData
from psclient.observe.timeline import timeline_json

_UPDATE_SECONDS = 1.0
_LAST_UPDATE_SECONDS = 2.0  # how long closing waits for the open pages to take it
_REFUSAL = (
    "Use the whole URL that client.dashboard() has returned, or send the job's token, from "
    f"{tokens.VARIABLE}, as a bearer token"
)
_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/elements.js": ("elements.js", "text/javascript"),
    "/formats.js": ("formats.js", "text/javascript"),
    "/charts.js": ("charts.js", "text/javascript"),
    "/sections.js": ("sections.js", "text/javascript"),
}


class Dashboard(socketserver.ThreadingTCPServer):
    """A web server for the dashboard page, its data, the metrics and the timeline.

    It serves from a thread of its own, from when it is made until `close`. An open page gets
    its data as a stream of server-sent events, so that `close` can tell it how the job has ended.

    Attributes:
        url: The address of the page. Its path cannot be guessed, and is not the job's token.
        loopback_only: Whether it listens only on loopback. If so, requests must name that as their
            host.
    """

    allow_reuse_address = daemon_threads = True

    def __init__(self, host: str, port: int, monitor: Monitor) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except (OSError, OverflowError) as error:
            raise OSError(f"The dashboard cannot listen at {host}:{port}: {error}") from None
        self._journal, self._page_data = monitor.journal, PageData(monitor)
        self._streams_changed = threading.Condition()
        self._streams = 0
        self._last_update: bytes | None = None  # set by `close`, or after SIGTERM
        self._metrics = prometheus_client.CollectorRegistry()
        self._metrics.register(StatusCollector(monitor))
        url_host = socket.getfqdn() if host in ("", "0.0.0.0", "::") else host
        address = join_address(url_host, self.server_address[1])
        self._secret_path, self._tokens = secrets.token_urlsafe(16), tokens.held()
        self.url = f"http://{address}/{self._secret_path}/"
        self.loopback_only = network.is_loopback(address) and url_host == host
        monitor.exit_listeners.append(self._end_updates)
        background.thread("dashboard", self.serve_forever, 0.1).start()

    def close(self) -> None:
        """Tells the open pages how the job has ended, stops serving, and frees the port."""
        self.shutdown()
        self.server_close()
        self._end_updates()

    def admit(self, path: str, authorization: str) -> str | None:
        """Returns a request's path without the secret part, or `None` if it is a stranger's.

        A request that has the job's token, as Prometheus can send it, needs no such part.
        """
        first, slash, rest = path.removeprefix("/").partition("/")
        if tokens.matches(first, self._secret_path):
            return slash + rest
        scheme, _, shown = authorization.partition(" ")
        has_token = any(tokens.matches(shown.strip(), token) for token in self._tokens)
        return path if has_token and scheme.lower() == "bearer" else None

    def updates(self) -> Generator[bytes, None, None]:
        """Yields the page's data as JSON, once a second and once more when the server closes."""
        changed = self._streams_changed
        with changed:
            self._streams += 1
        try:
            while self._last_update is None:
                yield self._update()
                with changed:
                    changed.wait_for(lambda: self._last_update is not None, _UPDATE_SECONDS)
            yield self._last_update
        finally:
            with changed:
                self._streams -= 1
                changed.notify_all()

    def content(self, path: str) -> tuple[bytes, str] | None:
        """Returns the body and the content type for a URL path, or `None` if it is unknown."""
        if path in _FILES:
            name, kind = _FILES[path]
            file = importlib.resources.files(__package__) / "page" / name
            return file.read_bytes(), f"{kind}; charset=utf-8"
        if path == "/metrics":
            text = prometheus_client.generate_latest(self._metrics)
            return text, prometheus_client.CONTENT_TYPE_LATEST
        if path == "/trace.json":
            return timeline_json(self._journal).encode(), "application/json"
        if path == "/now.json":
            return self._update(), "application/json"
        return None

    def _end_updates(self) -> None:
        """Makes the last update, and waits a moment for the open pages to be sent it."""
        last_update = self._last_update or self._update(ended=True)
        with self._streams_changed:
            self._last_update = last_update
            self._streams_changed.notify_all()
            self._streams_changed.wait_for(lambda: not self._streams, _LAST_UPDATE_SECONDS)

    def _update(self, *, ended: bool = False) -> bytes:
        return json.dumps(self._page_data.take(ended=ended)).encode()


class _Handler(http.server.BaseHTTPRequestHandler):
    """Answers one HTTP request from the `Dashboard`'s content."""

    server: Dashboard
    timeout = 10

    def do_GET(self) -> None:
        asked = self.path.partition("?")[0]
        path = self.server.admit(asked, self.headers.get("Authorization", ""))
        with contextlib.suppress(ConnectionError, TimeoutError):  # the reader has gone
            if self.server.loopback_only and not _is_loopback_host(self.headers.get("Host", "")):
                # Otherwise any web page could read this one, by pointing its own name at loopback.
                self.send_error(403, "Ask for this page as localhost")
            elif path is None:
                self.send_error(403, _REFUSAL)
            elif not path:  # the page's own links need the last slash
                self.send_response(301)
                self.send_header("Location", f"{asked}/")
                self.end_headers()
            elif path == "/updates":
                self._send_updates()
            elif content := self.server.content(path):
                self._send_headers(content[1])
                self.wfile.write(content[0])
            else:
                self.send_error(404)

    def _send_updates(self) -> None:
        self._send_headers("text/event-stream")
        with contextlib.closing(self.server.updates()) as updates:
            for update in updates:
                self.wfile.write(b"data: " + update + b"\n\n")

    def _send_headers(self, content_type: str) -> None:
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Security-Policy", "default-src 'self'; img-src data:")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Referrer-Policy", "no-referrer")
        self.send_header("Cache-Control", "no-store")
        self.send_header("X-Accel-Buffering", "no")  # or a proxy such as nginx holds updates back
        self.end_headers()

    def log_message(self, *args: Any) -> None:
        """Logs nothing, because a line for each request would flood the job's own log."""


def _is_loopback_host(host: str) -> bool:
    """Returns whether the value of a Host header names this machine's loopback."""
    try:
        name = urllib.parse.urlsplit(f"//{host}").hostname or ""
        return network.is_loopback(join_address(name, 1))
    except ValueError:
        return False
