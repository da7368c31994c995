"""Mediated calls in unusual circumstances have the effect that the kernel's own would have."""

import pytest

from support.processes import python

BIND_DESCRIPTOR_0 = """
    import os, socket
    os.close(0)
    server = socket.socket(socket.AF_UNIX)
    server.bind("server")
    server.listen()
    print(server.fileno(), os.path.basename(server.getsockname()))
"""
NO_FREE_DESCRIPTOR = """
    import contextlib, errno, os, resource
    with open("kept", "w") as file:
        file.write("precious")
    resource.setrlimit(resource.RLIMIT_NOFILE, (20, 20))
    with contextlib.suppress(OSError):
        for _ in range(20):
            last = os.dup(1)
    for name, flags in (("kept", 0), ("kept", os.O_APPEND), ("new", os.O_EXCL), ("new", 0)):
        try:
            os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | flags)
        except OSError as error:
            print(errno.errorcode[error.errno], end=" ")
    print(os.path.getsize("kept"), os.path.exists("new"), end=" ")
    os.close(last)
    open("kept", "w").close()
    print(os.path.getsize("kept"))
"""
# The signal may come before the thread waits, so it is sent until the thread has ended.
SIGNAL_FOR_ANOTHER_THREAD = """
    import ctypes, errno, os, signal, threading
    libc = ctypes.CDLL(None, use_errno=True)
    os.mkfifo("pipe")
    signal.signal(signal.SIGUSR2, lambda *_: None)
    def wait():
        print(libc.open(b"pipe", os.O_WRONLY), errno.errorcode[ctypes.get_errno()])
    (thread := threading.Thread(target=wait, daemon=True)).start()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
    for _ in range(100):
        thread.join(0.2)
        if thread.is_alive():
            os.kill(os.getpid(), signal.SIGUSR2)
"""


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (BIND_DESCRIPTOR_0, "0 server"),
        (NO_FREE_DESCRIPTOR, "EMFILE EMFILE EMFILE EMFILE 8 False 0"),
        (SIGNAL_FOR_ANOTHER_THREAD, "-1 EINTR"),
    ],
    ids=["bind-descriptor-0", "no-free-descriptor", "signal-for-another-thread"],
)
async def test_a_call_does_what_it_does_without_a_sandbox(run, scratch, source, expected):
    assert scratch.host(f"mkdir bare; cd bare; {python(source)}").strip() == expected
    result = await run(python(source))
    assert result.stdout.strip() == expected, result.stderr
