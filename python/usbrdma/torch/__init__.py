"""The `torch.distributed` backend "usbrdma".

PyTorch finds it by an entry point. Where that is turned off, importing this module registers it.
"""

import functools
import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist

import usbrdma_autoload
from usbrdma.errors import Error
from usbrdma.group import Group
from usbrdma.torch.process_group import ProcessGroup
from usbrdma.torch.store import join_through
from usbrdma.torch.work import translate

__all__ = ["ProcessGroup", "create_process_group"]


def create_process_group(options: Any) -> ProcessGroup:
    """`options` is what PyTorch gives the creator of a backend."""
    timeout: timedelta = options.timeout
    collective_timeout = None if os.environ.get("USBRDMA_COLLECTIVE_TIMEOUT_MS") else timeout.total_seconds()
    world = dist.group.WORLD
    try:
        group: Group
        if isinstance(world, ProcessGroup):
            group = world.group.subgroup(options.global_ranks_in_group, collective_timeout)
        else:
            group = join_through(options.store, options.group_rank, options.group_size, timeout, collective_timeout)
    except Error as error:
        raise translate(error) from error
    return ProcessGroup(group, timeout, options.group_id)


def _allow_monitored_barrier() -> None:
    """PyTorch's function refuses every backend but Gloo by name, before it asks the group."""
    original = dist.monitored_barrier

    @functools.wraps(original)
    def monitored_barrier(group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        chosen = dist.group.WORLD if group is None else group
        if isinstance(chosen, ProcessGroup):
            chosen.monitored_barrier(timedelta(seconds=timeout) if isinstance(timeout, float) else timeout, wait_all_ranks)
        else:
            original(group, timeout, wait_all_ranks)

    dist.monitored_barrier = dist.distributed_c10d.monitored_barrier = monitored_barrier


usbrdma_autoload.register()
_allow_monitored_barrier()
