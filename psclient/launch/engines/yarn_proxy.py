"""Keeping the traffic with skein's driver, its master and YARN's nodes off any proxy."""

from __future__ import annotations

import urllib.request
from typing import Any

DIRECT_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
"""Opens a URL of the cluster, whatever `http_proxy` says."""


def connect_directly(skein: Any) -> None:
    """Has each connection that skein makes from now on ignore `http_proxy` and its like.

    skein has no option for that, so this replaces the gRPC module that it sees.
    """
    if not isinstance(skein.core.grpc, _DirectGrpc):
        skein.core.grpc = _DirectGrpc(skein.core.grpc)


class _DirectGrpc:
    """The `grpc` module, except that its secure channels use no proxy."""

    def __init__(self, grpc: Any) -> None:
        self._grpc = grpc

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grpc, name)

    def secure_channel(self, target: str, credentials: Any, options: Any) -> Any:
        options = [*options, ("grpc.enable_http_proxy", 0)]
        return self._grpc.secure_channel(target, credentials, options)
