"""The only module that uses Ray. Ray is imported lazily, since it reads the environment on import."""

import logging
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar
from unittest.mock import patch

from cutline.apps.batch_inference.credentials import redact_credentials
from cutline.errors import CutlineError

T = TypeVar("T")
R = TypeVar("R")

_DEFAULT_THREAD_COUNT = 2

_NO_TELEMETRY_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DATA_USAGE_DISABLED": "1"}
_LOCAL_CLUSTER_ENVIRONMENT = {
    # On any operating system, this binds Ray to loopback and stops it from probing a route to 8.8.8.8.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, each worker would reinstall the project.
    "RAY_AUTH_MODE": "token",  # Ray's ports run code, and other users of this machine can reach them.
}


@contextmanager
def connect_to_cluster(address: str | None = None) -> Iterator[None]:
    """Connect to the cluster at `address`, or start a loopback-only cluster if `address` is None.

    If this process is already connected to a cluster, that connection is used and stays open.
    """
    with ExitStack() as stack:
        local_environment = (
            {} if address else _LOCAL_CLUSTER_ENVIRONMENT | {"RAY_AUTH_TOKEN": secrets.token_hex()}
        )
        stack.enter_context(patch.dict(os.environ, _NO_TELEMETRY_ENVIRONMENT))
        os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")  # Ray Data triggers a spurious error log.
        with patch.dict(os.environ, local_environment):
            import ray

        if not ray.is_initialized():
            os.environ.update(local_environment)
            stack.callback(ray.shutdown)
            logging_options: Any = {"logging_level": logging.ERROR, "log_to_driver": False}
            if address:
                try:
                    ray.init(address, **logging_options)
                except (ConnectionError, ValueError, ImportError, ray.exceptions.RayError) as error:
                    message = f"{address}: cannot connect to the Ray cluster: {error}"
                    raise CutlineError(redact_credentials(message, address)) from None
            else:
                _restrict_to_loopback(stack, ray.__version__)
                # Without a TPU count, Ray would query Google's metadata service to detect TPUs.
                ray.init("local", include_dashboard=False, resources={"TPU": 0}, **logging_options)
        yield


def _restrict_to_loopback(stack: ExitStack, ray_version: str) -> None:
    """Patch Ray's private attributes, since it has no public setting. Any release may rename them."""
    try:
        stack.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
        # Even with the dashboard and usage reporting disabled, Ray starts a server that queries the
        # metadata services of three cloud providers.
        stack.enter_context(patch("ray._private.node.Node.start_api_server"))
    except (AttributeError, ImportError) as error:
        raise CutlineError(
            f"Ray {ray_version} cannot be restricted to the loopback interface. "
            "Install Ray 2.61, or start a cluster yourself and pass it as --address."
        ) from error


@dataclass(frozen=True)
class WorkerPool:
    worker_count: int
    threads_per_worker: int
    device: str
    """Unless it is "cpu", each worker reserves one GPU."""

    @classmethod
    def from_cluster_resources(
        cls,
        device: str = "auto",
        threads_per_worker: int | None = None,
        worker_count: int | None = None,
        can_autoscale: bool = False,
    ) -> "WorkerPool":
        """Return a pool of `worker_count` workers, by default as many as the cluster's resources allow.

        `worker_count` may exceed the current capacity only if `can_autoscale` is True.
        """
        import ray

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        if device == "auto" and not any(node.get("GPU") for node in nodes):
            device = "cpu"
        max_core_count = int(max(node.get("CPU", 0) for node in nodes))
        if not threads_per_worker:
            threads_per_worker = min(_DEFAULT_THREAD_COUNT, max_core_count or _DEFAULT_THREAD_COUNT)
        worker_resources = {"CPU": threads_per_worker}
        if device != "cpu":
            worker_resources["GPU"] = 1
        capacity = sum(
            int(min(node.get(name, 0) // amount for name, amount in worker_resources.items()))
            for node in nodes
        )
        required_count = worker_count or 1
        if required_count > capacity and not (worker_count and can_autoscale):
            description = " and ".join(f"{amount} {name}" for name, amount in worker_resources.items())
            raise CutlineError(
                f"the cluster has capacity for {capacity} workers with {description} each, "
                f"not {required_count}"
            )
        return cls(worker_count or capacity, threads_per_worker, device)

    def map_unordered(self, function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
        """Yield `function(item)` for each item as it completes. An item whose worker dies is retried."""
        import ray.data
        from ray import cloudpickle

        class WorkerActor:  # For a class, Ray keeps each worker process alive, so the model loads once.
            def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
                return {"result": cloudpickle.dumps(function(cloudpickle.loads(row["item"])))}

        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = False
        context.max_consecutive_actor_init_deaths = 10  # A node may be preempted while it starts.
        context.execution_no_progress_timeout_s = -1  # On a CPU, a shard can take an hour.
        pool_size = min(self.worker_count, len(items))
        pool = ray.data.ActorPoolStrategy(
            min_size=1, initial_size=pool_size, max_size=pool_size, max_tasks_in_flight_per_actor=1
        )
        rows = [cloudpickle.dumps(item) for item in items]
        results = ray.data.from_items(rows, override_num_blocks=len(rows)).map(
            WorkerActor, compute=pool, num_cpus=self.threads_per_worker, num_gpus=int(self.device != "cpu")
        )
        try:
            for batch in results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                yield from map(cloudpickle.loads, batch["result"].to_pylist())
        except ray.exceptions.RayError as error:
            reason = redact_credentials(str(error).strip().rpartition("\n")[2])
            raise CutlineError(f"the cluster failed ({reason}). Finished parts are kept.") from None
