"""A worker group on a Dask cluster: one actor per worker, with equally many rows each."""

import concurrent.futures
import contextlib
import functools
import pickle
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

import numpy as np

from widemargin.engine.backends import dask_rows
from widemargin.engine.backends.shard_sources import (
    BlockValidator,
    DaskRows,
    LocalRows,
    get_affinity_options,
)
from widemargin.engine.backends.worker_group import Host, HostLostError, Messages, WorkerGroup
from widemargin.engine.runtime.arrays import Matrix
from widemargin.engine.runtime.blas import limit_blas_threads
from widemargin.engine.runtime.extras import import_extra
from widemargin.engine.runtime.threads import Executor

Result = TypeVar("Result")

# The interval at which a waiting client checks which workers are alive.
POLL_SECONDS = 0.5
# A cloud machine starts within about this time.
WORKER_WAIT_SECONDS = 60
# More failures than this indicate a systematic cause, which retries would only repeat.
MAX_LOSSES_PER_HOST = 5
_WORKER_FAILURE_MESSAGE = (
    f"Dask workers keep dying: more than {MAX_LOSSES_PER_HOST} failures per worker. "
    "The usual cause is too little memory; raise memory_limit or add workers."
)


def get_current_client(is_required: bool) -> Any:
    """Return the current `distributed.Client`, or None if there is none."""
    if is_required or "distributed" in sys.modules:
        with contextlib.suppress(ValueError):
            return import_extra("distributed", "dask").get_client()
    if is_required:
        raise ValueError('device="dask" needs a cluster. Create a distributed.Client first.')
    return None


@contextlib.contextmanager
def release_worker_thread() -> Iterator[None]:
    """Inside a Dask task, release the worker's thread slot, which the awaited tasks may need."""
    with contextlib.ExitStack() as stack:
        if distributed := sys.modules.get("distributed"):
            with contextlib.suppress(ValueError):  # not inside a task
                stack.enter_context(distributed.worker_client())
        yield


def retry_on_worker_failure(client: Any, attempt: Callable[[list[str]], Result]) -> Result:
    """Call `attempt` with the worker addresses, and retry if it fails while a worker is lost."""
    failure_count = 0
    while True:
        workers = _wait_for_workers(client)
        try:
            return attempt(workers)
        except Exception as error:
            time.sleep(POLL_SECONDS)  # lets the scheduler detect the failure
            if not _has_lost_worker(client, workers):
                raise
            if (failure_count := failure_count + 1) > MAX_LOSSES_PER_HOST * len(workers):
                raise MemoryError(_WORKER_FAILURE_MESSAGE) from error


def _has_lost_worker(client: Any, workers: list[str]) -> bool:
    return not set(workers) <= set(client.nthreads())


def _wait_for_workers(client: Any) -> list[str]:
    while not (workers := client.nthreads()):
        try:  # an adaptive cluster starts a worker only when a task is waiting for one
            client.submit(int, pure=False).result(timeout=WORKER_WAIT_SECONDS)
        except TimeoutError:
            raise ValueError(
                f"The cluster has had no worker for {WORKER_WAIT_SECONDS} s. Start a worker."
            ) from None
    return sorted(workers)


class _Actor:
    def __init__(self, X: Any, first_row: int) -> None:
        n_threads = import_extra("distributed", "dask").get_worker().state.nthreads
        self._host = Host(X, first_row, Executor(n_threads))

    def execute_message(self, message: bytes) -> bytes:
        """Return exceptions in the response, so that any other failure means a lost worker."""
        try:
            with limit_blas_threads():
                return pickle.dumps((self._host.execute_requests(pickle.loads(message)), None), 5)
        except Exception as error:
            return pickle.dumps((None, error))


class Cluster(WorkerGroup):
    """Create it with `from_local_rows` or `from_dask_rows`. `round_trip_count` and `n_bytes`
    measure the traffic."""

    def __init__(
        self, client: Any, X: Any, validate_block: BlockValidator | None, workers: list[str]
    ) -> None:
        host_count = min(len(workers), X.shape[0])
        super().__init__(np.arange(host_count + 1) * X.shape[0] // host_count)
        self.client, self.round_trip_count, self.n_bytes = client, 0, 0
        self._rows = (
            LocalRows(client, X, self.bounds.tolist())
            if validate_block is None
            else DaskRows(client, X, self.bounds.tolist(), validate_block, workers)
        )
        self._actors: dict[int, Any] = {}
        self._start_actors(list(range(host_count)), workers)

    @classmethod
    def from_local_rows(cls, client: Any, X: Matrix) -> Self:
        return retry_on_worker_failure(client, functools.partial(cls, client, X, None))

    @classmethod
    def from_dask_rows(
        cls, client: Any, X: Any, validate_block: BlockValidator, *vectors: Any
    ) -> tuple[Self, Any]:
        """Return the cluster, and the per-row `vectors` in local memory. Each partition is read
        once."""

        def distribute_rows(workers: list[str]) -> tuple[Self, Any]:
            array, *local_vectors = dask_rows.persist_inputs(X, *vectors)
            if not array.shape[0]:
                raise ValueError("X has 0 sample(s) while a minimum of 1 is required.")
            # List the workers again, since the cluster may have grown.
            worker_group = cls(client, array, validate_block, _wait_for_workers(client))
            if _has_lost_worker(client, workers):  # recomputed rows may be in another order
                raise HostLostError
            return worker_group, local_vectors

        return retry_on_worker_failure(client, distribute_rows)

    def _start_actors(self, hosts: list[int], workers: list[str]) -> None:
        """Start the actors of `hosts` on the workers that have the fewest actors."""
        used_addresses = [
            actor._address for host, actor in self._actors.items() if host not in hosts
        ]
        futures = {}
        for host in hosts:
            used_addresses.append(address := min(workers, key=used_addresses.count))
            shard = self._rows.send_shard(host, address), int(self.bounds[host])
            futures[host] = self.client.submit(
                _Actor, *shard, actor=True, **get_affinity_options(address)
            )
        self._actors |= {host: future.result() for host, future in futures.items()}

    def send_full_matrix(self, address: str) -> Any:
        """Return a future of the full X on the worker at `address`."""
        return self._rows.send_full_matrix(address)

    def _deliver_messages(self, messages: Messages, epoch: int) -> list[Any]:
        with self._lock:  # waits while another thread replaces a host
            if self.epoch != epoch:
                raise HostLostError
        responses, lost_hosts = self._send_messages(messages)
        with self._lock:
            if lost_hosts and self.epoch == epoch:
                self._replace_hosts(lost_hosts)
            if self.epoch != epoch:
                raise HostLostError
        for _, error in responses.values():
            if error is not None:
                raise error
        return [responses[host][0] for host in messages]

    def _send_messages(self, messages: Messages) -> tuple[dict[int, Any], list[int]]:
        """Return the responses by host, and the hosts that did not respond."""
        actors, calls, responses = dict(self._actors), {}, {}
        for host, requests in messages.items():
            message = pickle.dumps(requests, 5)
            self.n_bytes += len(message)
            with contextlib.suppress(RuntimeError, ValueError):  # the actor is known to be lost
                calls[host] = actors[host].execute_message(message)
        for host, call in calls.items():
            if (reply := self._wait_for_response(call, actors[host]._address)) is not None:
                responses[host], self.n_bytes = pickle.loads(reply), self.n_bytes + len(reply)
        self.round_trip_count += 1
        return responses, [host for host in messages if host not in responses]

    def _wait_for_response(self, call: Any, address: str) -> bytes | None:
        while True:
            try:
                return call.result(timeout=POLL_SECONDS)
            except TimeoutError:
                if address not in self.client.nthreads():
                    return None
            except (OSError, concurrent.futures.CancelledError):
                return None

    def _replace_hosts(self, lost_hosts: list[int]) -> None:
        while lost_hosts:
            self.epoch += 1
            if self.epoch > MAX_LOSSES_PER_HOST * self.size:
                raise MemoryError(_WORKER_FAILURE_MESSAGE)
            time.sleep(POLL_SECONDS)  # lets the scheduler detect the failure
            retry_on_worker_failure(self.client, functools.partial(self._start_actors, lost_hosts))
            persistent = [requests for _, requests in sorted(self._persistent.copy().items())]
            _, lost_hosts = self._send_messages(
                {host: [requests[host] for requests in persistent] for host in lost_hosts}
            )
