"""Remote calls to hosts that each hold a contiguous range of the rows of X.

A `Request` is a function call to execute on a host, and a `Handle` refers to an object that the
hosts store. Requests that need no response can be sent ahead of one that does, in one round trip.
"""

import abc
import itertools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import numpy as np

from widemargin.engine.runtime.arrays import Array, Matrix
from widemargin.engine.runtime.threads import Executor

Params = ParamSpec("Params")
Result = TypeVar("Result")
Stored = TypeVar("Stored")


class HostLostError(Exception):
    """A host was replaced by a new one, which has only the persistent objects."""


class Host:
    def __init__(self, X: Matrix, first_row: int, executor: Executor) -> None:
        self.X, self.first_row, self.executor = X, first_row, executor
        self.objects: dict[int, Any] = {}

    def execute_requests(self, requests: Sequence["Request[Any]"]) -> Any:
        """Return the result of the last request."""
        result = None
        for request in requests:
            result = request.execute_on(self)
        return result

    def delete_objects(self, keys: Sequence[int]) -> None:
        for key in keys:
            self.objects.pop(key, None)


class Request(Generic[Result]):
    """The call `function(host, *args, **kwargs)`. The function and arguments must be picklable."""

    def __init__(
        self,
        function: Callable[Concatenate[Host, Params], Result],
        *args: Params.args,
        **kwargs: Params.kwargs,
    ) -> None:
        self._function: Callable[..., Result] = function
        self._args, self._kwargs = args, kwargs

    def execute_on(self, host: Host) -> Result:
        return self._function(host, *self._args, **self._kwargs)


@dataclass(frozen=True)
class Handle(Generic[Stored]):
    """Refers to one object on each host. Its methods build requests, and send nothing."""

    key: int

    def request_store(self, constructor: Request[Stored]) -> Request[None]:
        """The result of `constructor` stays on the host, as the object of this handle."""
        return Request(self._store_object, constructor)

    def request_call(
        self,
        method: Callable[Concatenate[Stored, Params], Result],
        *args: Params.args,
        **kwargs: Params.kwargs,
    ) -> Request[Result]:
        """The call `method(stored_object, *args, **kwargs)`."""
        return Request(self._call_method, method, args, kwargs)

    def _store_object(self, host: Host, constructor: Request[Stored]) -> None:
        host.objects[self.key] = constructor.execute_on(host)

    def _call_method(
        self,
        host: Host,
        method: Callable[..., Result],
        args: tuple[object, ...],
        kwargs: Mapping[str, object],
    ) -> Result:
        return method(host.objects[self.key], *args, **kwargs)


# The requests of one round trip, by host index. A host that has none is not contacted.
Messages = Mapping[int, Sequence[Request[Any]]]


class WorkerGroup(abc.ABC):
    """Host h has rows bounds[h] to bounds[h + 1]. `epoch` counts the host replacements."""

    def __init__(self, bounds: Array) -> None:
        self.bounds, self.size, self.epoch = bounds, len(bounds) - 1, 0
        self._keys, self._lock = itertools.count(1), threading.Lock()
        self._persistent: dict[int, Sequence[Request[None]]] = {}
        self._released_keys: list[int] = []

    @abc.abstractmethod
    def _deliver_messages(self, messages: Messages, epoch: int) -> list[Any]:
        """Return the result of each message's last request, in the order of `messages`."""

    def send_requests(
        self,
        requests: Mapping[int, Request[Result]],
        epoch: int,
        pending: Sequence[Sequence[Request[None]]] = (),
    ) -> list[Result]:
        """Execute `requests`, keyed by host index, on objects that were created in `epoch`.

        Each item of `pending` has one request per host, and is executed first.
        """
        deletions = []
        if len(requests) == self.size and (released := self._released_keys):
            keys = [released.pop() for _ in range(len(released)) if released]
            deletions.append(Request(Host.delete_objects, keys))
        messages: Messages = {
            host: [*deletions, *(earlier[host] for earlier in pending), request]
            for host, request in requests.items()
        }
        return self._deliver_messages(messages, epoch)

    def send_with_retry(self, requests: Mapping[int, Request[Result]]) -> list[Result]:
        """As `send_requests`, for requests that use only persistent objects."""
        while True:
            try:
                return self.send_requests(requests, self.epoch)
            except HostLostError:
                continue

    def broadcast_request(self, request: Request[Result]) -> list[Result]:
        return self.send_with_retry(dict.fromkeys(range(self.size), request))

    def create_handle(self, owner: object) -> Handle[Any]:
        """The hosts keep the handle's objects for as long as `owner` lives."""
        key = next(self._keys)
        weakref.finalize(owner, _release_key, self._released_keys, self._persistent, key)
        return Handle(key)

    def create_persistent(
        self, owner: object, constructors: Sequence[Request[Stored]]
    ) -> Handle[Stored]:
        """Create an object on each host, and again on any host that replaces a lost one."""
        handle: Handle[Stored] = self.create_handle(owner)
        self._persistent[handle.key] = requests = list(map(handle.request_store, constructors))
        self.send_with_retry(dict(enumerate(requests)))
        return handle

    def split_by_host(self, rows: Array) -> list[Array]:
        """Per host, the ascending indices into `rows` of the rows that it holds."""
        owners = np.searchsorted(self.bounds, rows, "right").astype(np.int16) - 1
        ends = np.cumsum(np.bincount(owners, minlength=self.size))
        return np.split(np.argsort(owners, kind="stable"), ends[:-1])


def _release_key(released_keys: list[int], persistent: dict[int, Any], key: int) -> None:
    persistent.pop(key, None)
    released_keys.append(key)
