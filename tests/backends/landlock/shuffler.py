"""Does seeded file operations in the current folder, and prints each result and the final tree."""

import ctypes
import fcntl
import os
import random
import stat
import sys

rng = random.Random(int(sys.argv[1]))
libc = ctypes.CDLL(None, use_errno=True)
FLAGS = (os.O_CREAT, os.O_CREAT, os.O_EXCL, os.O_TRUNC, os.O_APPEND, os.O_NOFOLLOW, os.O_DIRECTORY)
top = os.open(".", os.O_RDONLY)


def path():
    name = "/".join(
        rng.choices(["a", "b", "c", "d", "."], [4, 4, 4, 4, 1], k=rng.choice([1, 1, 2, 3]))
    )
    start = rng.choices(["", f"{os.getcwd()}/", "/proc/self/cwd/", f"/dev/fd/{top}/"], [9, 1, 1, 1])
    return rng.choices([start[0] + name, name + "/", "", "n" * 300], [40, 3, 1, 1])[0]


def opened(name, flags, mode):
    if flags & os.O_CREAT:
        flags &= ~os.O_DIRECTORY  # kernels differ on the two together
    file = os.open(name, flags | os.O_NONBLOCK, mode)
    try:
        if flags & os.O_ACCMODE and stat.S_ISREG(os.fstat(file).st_mode):
            os.write(file, b"text")
            os.fchmod(file, mode)
            os.utime(file, (5, 6))
        return fcntl.fcntl(file, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK)
    finally:
        os.close(file)


def renamed(source, target, flags):
    if libc.renameat2(top, source.encode(), top, target.encode(), flags):
        raise OSError(ctypes.get_errno(), "")


def timed(name, follows):
    os.utime(name, ns=(1, 2), follow_symlinks=follows)
    return os.stat(name, follow_symlinks=follows).st_mtime_ns


def step():
    a, b, follows = path(), path(), rng.random() < 0.5
    mode = rng.choice([0o777, 0o755, 0o700, 0o744])
    flags = rng.randrange(3) | sum({flag for flag in FLAGS if rng.random() < 0.25})
    return rng.choice(
        [
            *[(opened, a, flags, mode)] * 4,
            *[(os.mkdir, a, mode), (os.rmdir, a), (os.unlink, a), (os.unlink, b)] * 2,
            (os.mkfifo, a, mode),
            (os.symlink, b.replace(os.getcwd(), "."), a),
            (lambda: os.link(a, b, src_dir_fd=top, follow_symlinks=follows),),
            *[(renamed, a, b, rng.randrange(3))] * 2,
            (os.chmod, a, mode),
            (lambda: os.chown(a, os.getuid(), -1, follow_symlinks=follows),),
            (os.truncate, a, rng.randrange(9)),
            (timed, a, follows),
            (lambda: os.setxattr(a, "user.x", b"value", follow_symlinks=follows),),
            (lambda: os.getxattr(a, "user.x", follow_symlinks=follows),),
            (os.removexattr, a, "user.x"),
            (os.umask, rng.choice([0o022, 0o077, 0o002])),
        ]
    )


os.umask(0o022)
for _ in range(4000):
    function, *arguments = step()
    try:
        outcome = function(*arguments)
    except OSError as error:
        outcome = f"errno {error.errno}"
    print(function.__name__, repr(arguments).replace(os.getcwd(), "TOP"), outcome)
for folder, inner, files in sorted(os.walk(".")):
    for name in sorted(inner + files):
        state = os.lstat(f"{folder}/{name}")
        print(folder, name, state.st_mode, state.st_nlink, name in files and state.st_size)
