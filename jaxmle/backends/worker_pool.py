"""The threads that run kernels."""

import functools
import itertools
import os
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from typing import Any, Self

import numpy as np
from tqdm import tqdm

#: Seconds between updates of the progress bar and checks for an interrupt, so that both appear immediate.
POLL_INTERVAL = 0.1

_IDLE_LOCK = threading.Lock()


class WorkerPool:
    """Threads that any number of engines can share. Leaving its `with` block stops their work.

    Args:
        devices: The JAX devices to run on. An accelerator gets one thread, and CPUs one for each core in all.
        thread_count: How many threads to use instead.
        bar: A progress bar that counts finished jobs.

    Attributes:
        stop_flag: One integer, which kernels read at every step and return once it is not zero.
    """

    def __init__(self, devices: Sequence[Any], thread_count: int | None = None, bar: tqdm | None = None) -> None:
        self.devices, self.bar, self.is_cpu = tuple(devices), bar, devices[0].platform == "cpu"
        self.thread_count = thread_count or (self.is_cpu and os.process_cpu_count()) or len(devices)
        self.stop_flag = np.zeros(1, np.int64)
        self._executor = ThreadPoolExecutor(self.thread_count, thread_name_prefix="jaxmle")
        self._bar_lock, self._device_cycle = threading.Lock(), itertools.cycle(devices)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_flag[0] = 1
        self._executor.shutdown(wait=False)

    def run_tasks[Result](
        self, tasks: Sequence[Callable[[Any], Result]], count_finished: Callable[[], int] | None
    ) -> list[Result]:
        """Return the result of each task, which is called on a worker thread with a device.

        `count_finished` gives the number of jobs finished so far, if they are to show in the progress bar.
        """
        futures, reported_count = [self._executor.submit(self._run_on_device, task) for task in tasks], 0
        while True:
            _, pending = wait(futures, POLL_INTERVAL)
            self.raise_if_stopped()
            if count_finished:
                reported_count += self.count_jobs(count_finished() - reported_count)
            if not pending:
                return [future.result() for future in futures]

    def get_next_device(self) -> Any:
        """Return each of the devices in turn."""
        return next(self._device_cycle)

    def raise_if_stopped(self) -> None:
        if self.stop_flag[0]:
            raise CancelledError

    def count_jobs(self, count: int) -> int:
        """Add `count` finished jobs to the progress bar, and return `count`."""
        if self.bar is not None:
            with self._bar_lock:
                self.bar.update(count)
        return count

    def _run_on_device[Result](self, task: Callable[[Any], Result]) -> Result:
        self.raise_if_stopped()
        if self.is_cpu:
            return task(self.get_next_device())
        with _IDLE_LOCK:
            idle_devices = _get_idle_accelerators(self.devices)
        device = idle_devices.get()
        try:
            return task(device)
        finally:
            idle_devices.put(device)


@functools.cache
def _get_idle_accelerators(devices: tuple[Any, ...]) -> queue.LifoQueue[Any]:
    """Return the devices that no thread of this process is using. The last used is first, as it has the programs."""
    idle_devices: queue.LifoQueue[Any] = queue.LifoQueue()
    for device in reversed(devices):
        idle_devices.put(device)
    return idle_devices
