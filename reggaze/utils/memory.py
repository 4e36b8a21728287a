"""The host memory of a job."""

import os

MEBIBYTE = 2**20


def get_host_memory_bytes() -> int:
    """Return the RAM that Slurm allocated to the job on this node, or else the machine's RAM."""
    # Slurm sets one of the two variables, in MiB. A value of 0 means the whole node.
    allocated_mebibytes = int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or (
        int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * int(os.environ.get("SLURM_CPUS_ON_NODE", 0))
    )
    return allocated_mebibytes * MEBIBYTE or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
