"""This module names the remedy for each thing that the machine can run out of."""

import errno

PROCESSES = "end some processes, or raise `ulimit -u` or the cgroup's `pids.max`"
DESCRIPTORS = "close some files or sessions, or raise `ulimit -n`"
EITHER_LIMIT = "check the limits on processes (`ulimit -u`) and open files (`ulimit -n`)"

REMEDIES = {
    errno.EAGAIN: PROCESSES,
    errno.EMFILE: DESCRIPTORS,
    errno.ENFILE: "close some files, or raise the sysctl `fs.file-max`",
    errno.ENOMEM: "free some memory, or raise `ulimit -v`",
    errno.ENOSPC: "make room on the disk",
    errno.EDQUOT: "make room within your disk quota",
}


def is_of_threads(error: BaseException) -> bool:
    """Return whether this is Python's error for a thread that the kernel would not start."""
    return isinstance(error, RuntimeError) and "start new thread" in str(error)


def remedy(error: BaseException, otherwise: str = "put that right, and try again") -> str:
    """Return the remedy for the shortage behind an error, or `otherwise` if there is none."""
    if is_of_threads(error):
        return PROCESSES
    number = errno.ENOMEM if isinstance(error, MemoryError) else getattr(error, "errno", None)
    return REMEDIES.get(number or 0, otherwise)
