"""This module starts a command's first process, in a new session and with default signals."""

import contextlib
import ctypes
import errno
import functools
import os
import signal
import struct

from stockade.backends.launcher.protocol import Run
from stockade.backends.launcher.syscalls import close_all_but, libc

_PID = struct.Struct("i")
_IN_CHDIR = 1  # follows the errno that a child reports, if it is not from `exec`
_THROUGH_SHELL = (b"/bin/sh", b"-c", b'exec "$0" "$@"')  # for a script with no `#!`
_SET_DEFAULT_SIGNALS, _SET_SIGNAL_MASK, _SET_SESSION = 0x04, 0x08, 0x80  # in glibc and in musl
_Opaque = ctypes.c_long * 128  # more than either library needs for a spawn's settings
_Vector = ctypes.Array[ctypes.c_char_p]


class BadFolder(OSError):
    """The working folder could not be entered."""


def spawn(run: Run, base: dict[bytes, bytes], umask: int | None = None) -> int:
    """Start the program and return its pid, or raise OSError. `base` is the sandbox's variables.

    Pass `umask` while a mediator thread acts for other processes. It changes this process's umask
    and working folder as it goes, so the child must then set its own.
    """
    if umask is None:
        try:
            os.chdir(run.cwd)
        except OSError as error:
            raise BadFolder(error.errno, error.strerror) from None
    path = run.env.get(b"PATH", base.get(b"PATH", b"/usr/bin:/bin"))
    os.putenv(b"PATH", path)  # where the C library searches
    stdin = 0 if run.stdin is None else run.stdin  # the launcher's own is /dev/null
    if not run.argv[0]:
        raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
    environment = _environment(tuple((base | run.env).items()))
    if b"\0" in b"".join(run.argv):
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
    streams = stdin, run.stdout, run.stderr
    if run.terminal or umask is not None:
        return _fork(run, environment, streams, umask)
    try:
        return _posix_spawn(run.argv, environment, streams)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    return _posix_spawn([*_THROUGH_SHELL, *run.argv], environment, streams)


@functools.lru_cache(1)  # most commands have the variables of the one before
def _environment(variables: tuple[tuple[bytes, bytes], ...]) -> _Vector:
    if any(not name or b"=" in name or b"\0" in name + value for name, value in variables):
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
    return _vector([b"%s=%s" % each for each in variables])


def _posix_spawn(argv: list[bytes], environment: _Vector, streams: tuple[int, ...]) -> int:
    """Call the C library's `posix_spawnp`. In conda's Python, that of `os` cannot set a session."""
    pid, actions = ctypes.c_int(), _Opaque()
    _check(libc.posix_spawn_file_actions_init(actions))
    try:
        for number, descriptor in enumerate(streams):
            _check(libc.posix_spawn_file_actions_adddup2(actions, descriptor, number))
        vectors = _vector(argv), environment
        _check(libc.posix_spawnp(ctypes.byref(pid), argv[0], actions, _attributes(), *vectors))
    finally:
        libc.posix_spawn_file_actions_destroy(actions)
    return pid.value


@functools.cache
def _attributes() -> "ctypes.Array[ctypes.c_long]":
    attributes, flags = _Opaque(), _SET_SESSION | _SET_SIGNAL_MASK | _SET_DEFAULT_SIGNALS
    _check(libc.posix_spawnattr_init(attributes))  # which leaves the signal mask empty
    # The library would otherwise ask for each signal's handler before it resets that.
    _check(libc.posix_spawnattr_setsigdefault(attributes, b"\xff" * 128))
    _check(libc.posix_spawnattr_setflags(attributes, flags))
    return attributes


def _check(error: int) -> None:
    if error:
        raise OSError(error, os.strerror(error))


def _fork(run: Run, environment: _Vector, streams: tuple[int, ...], umask: int | None) -> int:
    """Start the program with what `posix_spawn` cannot give: a controlling terminal, or a umask.

    It could acquire a terminal only by opening it, which Landlock may forbid. The C library's
    `execvpe` searches PATH exactly as `posix_spawnp` does, and Python's does not.
    """
    argv, stops = run.argv, run.stops
    failures, report = os.pipe()
    with open(failures, "rb", buffering=0) as source, open(report, "wb", buffering=0) as sink:
        if not (pid := os.fork()):
            try:
                signal.pthread_sigmask(signal.SIG_SETMASK, [])
                if run.terminal:
                    os.login_tty(streams[0])
                else:
                    os.setsid()
                    for number, descriptor in enumerate(streams):
                        os.dup2(descriptor, number)
                if stops is not None:
                    _fork_as_job(stops)
                    sink.write(_PID.pack(os.getpid()))
                if umask is not None:
                    os.umask(umask)
                    if libc.chdir(run.cwd):
                        sink.write(bytes([ctypes.get_errno(), _IN_CHDIR]))
                        os._exit(126)
                for words in (argv, [*_THROUGH_SHELL, *argv]):
                    libc.execvpe(words[0], _vector(words), environment)
                    if (error := ctypes.get_errno()) != errno.ENOEXEC:
                        break
                sink.write(bytes([error]))
            finally:
                os._exit(126)
        sink.close()
        job = b"" if stops is None else source.read(_PID.size)
        if stops is not None and not job:
            os.waitpid(pid, 0)
            raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
        if failure := source.read(2):
            os.waitpid(pid, 0)
            if job:
                os.waitpid(_PID.unpack(job)[0], 0)
            kind = BadFolder if _IN_CHDIR in failure[1:] else OSError
            raise kind(failure[0], os.strerror(failure[0]))
    return _PID.unpack(job)[0] if job else pid


def _fork_as_job(stops: int) -> None:
    """Return in a child that is the terminal's foreground job, and report its stops from here.

    The kernel discards SIGTSTP in a process group that has no parent in its session, so a session's
    leader cannot be suspended. This process stays as that parent, as a shell would. It exits
    without reaping the job, so the launcher inherits the job's status and its use of resources.
    """
    if not (job := os.fork()):
        os.setpgid(0, 0)
        signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGTTOU])
        os.tcsetpgrp(0, os.getpid())
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        return
    # If SIGTERM for everyone ended this process, the job would get SIGHUP before it had cleared up.
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals())
    close_all_but(stops)
    changes = os.WEXITED | os.WSTOPPED | os.WNOWAIT
    while (change := os.waitid(os.P_PID, job, changes)) and change.si_code == os.CLD_STOPPED:
        with contextlib.suppress(OSError):
            if os.waitid(os.P_PID, job, os.WSTOPPED | os.WNOHANG):
                os.write(stops, bytes([change.si_status]))
    os._exit(0)


def _vector(texts: list[bytes]) -> _Vector:
    return (ctypes.c_char_p * (len(texts) + 1))(*texts)
