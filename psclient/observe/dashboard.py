"""The read-only web server behind `Client.dashboard`."""

from __future__ import annotations

import contextlib
import dataclasses
import http.server
import importlib.resources
import json
import socket
import socketserver
import time
import urllib.parse
from collections.abc import Callable
from typing import Any

import prometheus_client

from psclient import background
from psclient.clusters import network
from psclient.clusters.spec import join_address
from psclient.core.journal import Journal
from psclient.observe.diagnosis import Diagnosis
from psclient.observe.metrics import StatusCollector
from psclient.observe.status import Status, tables
from psclient.observe.timeline import timeline_json

_SECONDS_SHOWN = 60
_FINEST_SECONDS = 0.1  # calls closer than this, about one pixel, are drawn as one span
_PROBLEMS_SHOWN = 10
_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}


class Dashboard(socketserver.ThreadingTCPServer):
    """A web server for the dashboard page, its data, the metrics and the timeline.

    It serves from a thread of its own, from when it is made until `close`.

    Attributes:
        url: The address of the page.
        loopback_only: Whether it listens only on loopback. If so, requests must name that as their
            host.
    """

    allow_reuse_address = daemon_threads = True

    def __init__(
        self,
        host: str,
        port: int,
        journal: Journal,
        status: Callable[[], Status],
        diagnose: Callable[[], Diagnosis],
    ) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except (OSError, OverflowError) as error:
            raise OSError(f"The dashboard cannot listen at {host}:{port}: {error}") from None
        self._journal, self._status, self._diagnose = journal, status, diagnose
        self._metrics = prometheus_client.CollectorRegistry()
        self._metrics.register(StatusCollector(status))
        url_host = socket.getfqdn() if host in ("", "0.0.0.0", "::") else host
        address = join_address(url_host, self.server_address[1])
        self.url = f"http://{address}/"
        self.loopback_only = network.is_loopback(address) and url_host == host
        background.thread("dashboard", self.serve_forever, 0.1).start()

    def close(self) -> None:
        """Stops serving, and frees the port."""
        self.shutdown()
        self.server_close()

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
            return json.dumps(self._page_data()).encode(), "application/json"
        return None

    def _page_data(self) -> dict[str, Any]:
        """Returns what the page draws, which is served as /now.json.

        Times are in seconds before now. "rate" is the steps that finished, and "depth" the closures
        that were queued, in each whole second. "lanes" has each worker's calls as spans of `[began,
        ended, function, ending]`, in which like calls that nearly touch are merged.
        """
        status, now = self._status(), time.perf_counter()
        spans_by_worker: dict[int, list[list[Any]]] = {index: [] for index in status.workers}
        steps_per_second, queue_depth = [0] * _SECONDS_SHOWN, [0] * _SECONDS_SHOWN
        for call in self._journal.since(now - _SECONDS_SHOWN):
            if 0 <= (ago := int(now) - 1 - int(call.ended)) < _SECONDS_SHOWN:
                steps_per_second[-1 - ago] += call.steps
            for second in range(
                max(int(call.began), int(now) - _SECONDS_SHOWN), int(call.ended) + 1
            ):
                ago = max(0, int(now) - 1 - second)
                queue_depth[-1 - ago] = max(queue_depth[-1 - ago], call.queued)
            spans, label = spans_by_worker.setdefault(call.worker, []), [call.function, call.ending]
            if (
                spans
                and spans[-1][2:] == label
                and spans[-1][1] - (now - call.began) < _FINEST_SECONDS
            ):
                spans[-1][1] = now - call.ended
            else:
                spans.append([now - call.began, now - call.ended, *label])
        queue_depth[-1] = status.queued
        events = [
            event for event in self._journal.events.copy() if event.kind in ("error", "fault")
        ]
        return {
            "seconds": _SECONDS_SHOWN,
            "tables": tables(status),
            "diagnosis": dataclasses.asdict(self._diagnose()),
            "lanes": spans_by_worker,
            "rate": steps_per_second,
            "depth": queue_depth,
            "problems": [
                [now - event.ended, event.worker, event.text]
                for event in events[::-1][:_PROBLEMS_SHOWN]
            ],
        }


class _Handler(http.server.BaseHTTPRequestHandler):
    """Answers one HTTP request from the `Dashboard`'s content."""

    server: Dashboard
    timeout = 10

    def do_GET(self) -> None:
        if self.server.loopback_only and not _is_loopback_host(self.headers.get("Host", "")):
            # Otherwise any web page could read this one, by pointing its own name at loopback.
            return self.send_error(403, "Ask for this page as localhost")
        try:
            content = self.server.content(urllib.parse.urlsplit(self.path).path)
        except RuntimeError:
            return self.send_error(503, "The client is closed")
        if not content:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Type", content[1])
        self.send_header("Content-Security-Policy", "default-src 'self'; img-src data:")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Cache-Control", "no-store")
        with contextlib.suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(content[0])

    def log_message(self, *args: Any) -> None:
        """Logs nothing, because a line for each request would flood the job's own log."""


def _is_loopback_host(host: str) -> bool:
    """Returns whether the value of a Host header names this machine's loopback."""
    try:
        name = urllib.parse.urlsplit(f"//{host}").hostname or ""
        return network.is_loopback(join_address(name, 1))
    except ValueError:
        return False
