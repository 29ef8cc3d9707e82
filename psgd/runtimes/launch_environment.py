"""What a launcher has told this process through the environment. Nothing here starts MPI."""

import os

_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_RANKS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "MV2_COMM_WORLD_RANK", "PMIX_RANK", "SLURM_PROCID")

# With these, mpiexec would join an outer job, or spread the ranks over an allocation's other hosts.
_OUTER_JOB = (
    "PMI_", "PMIX_", "OMPI_COMM_WORLD_", "PRTE_LAUNCHED", "HYDRA_HOST_FILE", "HYDI_", "SLURM_JOBID", "SLURM_JOB_ID",
    "SLURM_NODELIST", "SLURM_JOB_NODELIST", "SLURM_STEP_", "PBS_JOBID", "PBS_NODEFILE", "LSB_JOBID", "LSB_MCPU_HOSTS",
    "PE_HOSTFILE",
)  # fmt: skip

# Open MPI 4 and 5 refuse root and more ranks than cores, and tie a rank to one core. MPICH ignores these.
_OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}


def _first(names: tuple[str, ...], default: int) -> int:
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdecimal()), default)


def launched_size() -> int:
    """How many processes the launcher started, which is 1 without a launcher."""
    return _first(_SIZES, 1)


def launched_rank() -> int:
    return _first(_RANKS, 0) if launched_size() > 1 else 0


def for_own_ranks() -> dict[str, str]:
    """The environment in which mpiexec starts any number of ranks on this host."""
    return _OPEN_MPI | {name: value for name, value in os.environ.items() if not name.startswith(_OUTER_JOB)}
