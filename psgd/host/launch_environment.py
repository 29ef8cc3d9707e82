"""What a launcher has told this process through the environment. Nothing here starts MPI."""

import os
from pathlib import Path

from psgd.errors import InputError

_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_RANKS = (
    "OMPI_COMM_WORLD_RANK",
    "PMI_RANK",
    "MV2_COMM_WORLD_RANK",
    "PMI_ID",
    "PALS_RANKID",
    "PMIX_RANK",
    "SLURM_PROCID",
)
_WITHOUT_SIZE = ("PMI_PORT", "PALS_RANKID")  # of `mpiexec -pmi-port`, and of Cray's launcher
_OF_MPIEXEC = ("OMPI_COMM_WORLD_SIZE", "MPI_LOCALNRANKS", "PALS_RANKID")  # which srun never sets

# With these, mpiexec would join an outer job, or spread the ranks over an allocation's other hosts.
_OUTER_JOB = (
    "PMI_", "PMIX_", "OMPI_COMM_WORLD_", "PRTE_LAUNCHED", "HYDRA_HOST_FILE", "HYDI_", "SLURM_JOBID", "SLURM_JOB_ID",
    "SLURM_NODELIST", "SLURM_JOB_NODELIST", "SLURM_STEP_", "PBS_JOBID", "PBS_NODEFILE", "LSB_JOBID", "LSB_MCPU_HOSTS",
    "PE_HOSTFILE", "HYDRA_BOOTSTRAP", "HYDRA_LAUNCHER", "HYDRA_RMK", "I_MPI_HYDRA_BOOTSTRAP", "PALS_",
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


def launched_size() -> int | None:
    """How many processes the launcher started, which is 1 without a launcher, and None if only MPI can tell."""
    if _is_in_slurms_shell():
        return 1
    if "PMI_SIZE" not in os.environ and any(name in os.environ for name in _WITHOUT_SIZE):
        return None
    return _first(_SIZES, 1)


def launched_rank() -> int:
    return 0 if launched_size() == 1 else _first(_RANKS, 0)


def refuse_other_launchers() -> None:
    """Their processes know nothing of each other through MPI, so each would train a run of its own."""
    if launched_size() == 1 and "RANK" in os.environ and (size := _first(("WORLD_SIZE",), 1)) > 1:
        raise InputError(
            f"torchrun, or a launcher like it, has started {size} processes (WORLD_SIZE), and each would train a "
            f"run of its own; start the script with `mpiexec -n {size + 1} python`, or with plain `python`"
        )


def for_own_ranks() -> dict[str, str]:
    """The environment in which mpiexec starts any number of ranks on this host."""
    own = {name: value for name, value in os.environ.items() if not name.startswith(_OUTER_JOB)}
    return _OPEN_MPI | own | {"HYDRA_LAUNCHER": "fork"}


def _is_in_slurms_shell() -> bool:
    """What is typed after `srun --pty bash` has all the variables of a task, though no other task runs it."""
    if "SLURM_PTY_PORT" not in os.environ or any(name in os.environ for name in _OF_MPIEXEC):
        return False
    task = _first(("SLURM_TASK_PID",), 0)
    if task == os.getpid() or _first(("SLURM_PROCID",), 0):
        return False
    try:  # a further srun from that shell may have started a script, which has no terminal
        has_variable = b"SLURM_PTY_PORT=" in Path(f"/proc/{task}/environ").read_bytes()
        return not has_variable or os.readlink(f"/proc/{task}/fd/0").startswith("/dev/pts/")
    except OSError:
        return True
