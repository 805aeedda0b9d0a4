"""Collective operations for data-parallel training. Without a launcher, `world_size` is 1."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object, reduce
from torch import Tensor

from cutline.errors import CutlineError
from cutline.runtime.device import DeviceConfig

T = TypeVar("T")


class DistributedContext:
    def __init__(self, device_config: DeviceConfig) -> None:
        state = PartialState(cpu=device_config.device.type == "cpu")
        self.world_size: int = state.num_processes
        self.rank: int = state.process_index
        self.is_main_process = self.rank == 0
        """Only the main process writes files and log messages."""
        self.device_config = device_config
        if self.world_size > 1 and device_config.device.type != "cpu":  # One GPU per process.
            self.device_config = replace(device_config, device=state.device)

    def get_local_shard(self, items: Sequence[T]) -> Sequence[T]:
        start = self.rank * len(items) // self.world_size
        stop = (self.rank + 1) * len(items) // self.world_size
        return items[start:stop]

    def all_reduce_mean(self, tensor: Tensor) -> None:
        if self.world_size > 1:
            tensor.copy_(reduce(tensor, "mean"))

    def all_gather_objects(self, items: list[T]) -> list[T]:
        """Return the `items` of all processes, concatenated in rank order. This is also a barrier."""
        return list(gather_object(items))

    def broadcast_object(self, value: T) -> T:
        """Return the `value` of rank 0."""
        result: T = broadcast_object_list([value])[0]
        return result

    @contextmanager
    def suppress_worker_logs(self) -> Iterator[None]:
        logger = logging.getLogger("cutline")
        level = logger.level
        logger.setLevel(level if self.is_main_process else logging.ERROR)
        try:
            yield
        finally:
            logger.setLevel(level)

    @contextmanager
    def synchronize_errors(self) -> Iterator[None]:
        """End the block with a barrier. A `CutlineError` or `OSError` in any process is raised in all."""
        try:
            yield
        except (CutlineError, OSError) as error:
            self.all_gather_objects([str(error)])
            raise
        errors: list[str] = self.all_gather_objects([])
        if errors:
            raise CutlineError(errors[0])
