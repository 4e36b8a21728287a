"""The torch.distributed process group of a data-parallel training job."""

import os
import re
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as distributed

from reggaze.utils.atomic import write_text
from reggaze.utils.distributed import RankContext

# The other ranks wait while rank 0 writes a checkpoint, which exceeds 100 GB for a full fine-tune.
PROCESS_GROUP_TIMEOUT = timedelta(hours=1)
RENDEZVOUS_POLL_INTERVAL_SECONDS = 0.2


@dataclass(frozen=True)
class ProcessGroup:
    """A process's rank, and collective operations. All ranks must call the collectives in the same order."""

    rank: int = 0
    world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        """True on rank 0, the only rank that writes to the run directory."""
        return self.rank == 0

    def get_shard[Item](self, items: Sequence[Item]) -> Sequence[Item]:
        """Return this rank's contiguous slice of `items`."""
        start = len(items) * self.rank // self.world_size
        stop = len(items) * (self.rank + 1) // self.world_size
        return items[start:stop]

    def all_gather[Item](self, shard: Sequence[Item]) -> list[Item]:
        """Concatenate the shards of all ranks in rank order, which is the inverse of `get_shard`."""
        if self.world_size == 1:
            return list(shard)
        shards: list[Any] = [None] * self.world_size
        distributed.all_gather_object(shards, shard)
        return [item for rank_shard in shards for item in rank_shard]

    def any_each(self, flags: Sequence[bool]) -> list[bool]:
        """Return, for each of `flags`, whether it is True on at least one rank."""
        return list(map(any, zip(*self.all_gather([flags]), strict=True)))

    def all_min(self, values: Sequence[int]) -> list[int]:
        """Return the minimum over ranks of each of `values`."""
        return list(map(min, zip(*self.all_gather([values]), strict=True)))

    def barrier(self) -> None:
        distributed.barrier()


@contextmanager
def open_process_group(context: RankContext, world_size: int = 1) -> Iterator[ProcessGroup]:
    """Initialize torch.distributed, with NCCL if CUDA is available and with Gloo otherwise."""
    os.environ.update(RANK=str(context.rank), LOCAL_RANK=str(context.local_rank), WORLD_SIZE=str(world_size))
    cuda_device = torch.device("cuda", context.local_rank) if torch.cuda.is_available() else None
    if cuda_device:
        torch.cuda.set_device(cuda_device)
    if context.master_address:
        store = _create_multi_node_store(context, context.master_address, world_size)
    else:
        store = _create_single_node_store(context, world_size)
    distributed.init_process_group(
        "nccl" if cuda_device else "gloo",
        store=store,
        rank=context.rank,
        world_size=world_size,
        timeout=PROCESS_GROUP_TIMEOUT,
        device_id=cuda_device,
    )
    yield ProcessGroup(context.rank, world_size)
    distributed.destroy_process_group()


def _create_single_node_store(context: RankContext, world_size: int) -> distributed.Store:
    """Create a FileStore, and default to the loopback interface, so that no port is open to the network."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    return distributed.FileStore(str(context.rendezvous_file), world_size)


def _create_multi_node_store(context: RankContext, host: str, world_size: int) -> distributed.Store:
    """Create a TCPStore on `host`, the node of rank 0.

    Rank 0 binds a free port, so that jobs never share a port. The other ranks read the port number from the
    rendezvous file.
    """
    if context.rank == 0:
        # If `host` is an IPv4 address, bind that address. Otherwise bind all interfaces, because a node's own
        # name often resolves to an address that other nodes cannot reach.
        server = socket.create_server((host if re.fullmatch(r"[\d.]+", host) else "", 0))
        port = server.getsockname()[1]
        write_text(context.rendezvous_file, str(port))
        return distributed.TCPStore(
            host,
            port,
            world_size,
            is_master=True,
            timeout=PROCESS_GROUP_TIMEOUT,
            master_listen_fd=server.detach(),
        )
    # NFS caches failed lookups, so Path.exists() could stay False. Listing the directory refreshes the cache.
    while context.rendezvous_file not in context.rendezvous_file.parent.iterdir():
        time.sleep(RENDEZVOUS_POLL_INTERVAL_SECONDS)
    port = int(context.rendezvous_file.read_text())
    return distributed.TCPStore(host, port, world_size, is_master=False, timeout=PROCESS_GROUP_TIMEOUT)
