"""The copies of cached values that one worker keeps."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from tensorflow.core.protobuf.remote_tensor_handle_pb2 import RemoteTensorHandle

from psclient.core.cached_values import CachedValue
from psclient.rpc import large_tensors
from psclient.rpc.channel import EagerChannel


class WorkerCache:
    """Sends cached values to one worker, and frees them there.

    The scheduler decides which values the worker should keep, and this class carries that out.
    Only the worker's own thread uses it.

    Attributes:
        handles: For each value that the worker has, the name by which a call refers to its copy.
    """

    def __init__(self, channel: EagerChannel) -> None:
        self._channel = channel
        self.handles: dict[CachedValue, RemoteTensorHandle] = {}

    def keep_only(self, wanted: Collection[CachedValue]) -> None:
        """Frees the worker's copy of every value that is not in `wanted`."""
        for cached in self.handles.keys() - wanted:
            self._channel.release(self.handles.pop(cached))

    def send_missing(self, cached_values: Collection[Any]) -> None:
        """Sends each value that the worker lacks, unless the user has dropped that value."""
        for cached in cached_values:
            if cached not in self.handles and (tensor := cached.tensor()) is not None:
                self.handles[cached] = large_tensors.send(self._channel, tensor)
