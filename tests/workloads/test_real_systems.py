"""What programs expect of a system, which `linux-landlock` has to give without any mount."""

import os

from support import escape
from support.processes import python
from support.workload import Workload, each


@each(
    Workload(
        "files-by-name",
        """
        mkdir -p /tmp/a/b; echo 1 > /tmp/a/f; ln -s /tmp/a/f /tmp/link; chmod 600 /tmp/a/f
        test "$(cat /tmp/link) $(stat -Lc %a /tmp/link)" = "1 600"; readlink /tmp/link
        mv /tmp/a /tmp/c; test "$(ls /tmp/c | xargs)" = "b f"; df /tmp; rm -r /tmp/c
        echo 2 > /tmp/same; test "$(cat "$TMPDIR/same")" = 2
        """,
        then="test -f /tmp/same && test ! -e /tmp/c",
    ),
    Workload("working-folder", "mkdir /tmp/d; cd /tmp/d; echo 1 > f; test -f /tmp/d/f"),
    Workload(
        "programs",
        r"""
        cp /bin/sh /tmp/sh; /tmp/sh -c true
        printf '#!/tmp/sh\ntest "$1" = "a b"\n' > /tmp/script; chmod +x /tmp/script
        /tmp/script 'a b'
        python3 -c 'import subprocess; subprocess.run(["/tmp/script", "a b"], cwd="/tmp", check=1)'
        """,
    ),
    Workload(
        "unix-socket",
        python("""
            import socket
            server = socket.create_server("/tmp/.s.socket", family=socket.AF_UNIX)
            socket.socket(socket.AF_UNIX).connect("/tmp/.s.socket")
        """),
    ),
    Workload(
        "java",
        """java -Djdk.attach.allowAttachSelf A.java""",
        setup="""echo 'import java.io.File; class A { public static void main(String[] a)
            throws Exception {
                File.createTempFile("abc", null);
                com.sun.tools.attach.VirtualMachine.attach("" + ProcessHandle.current().pid());
                System.exit(System.getProperty("user.home").equals(System.getenv("HOME")) ? 0 : 1);
            } }' > A.java""",
    ),
)
async def test_programs_that_insist_on_tmp_work(scratch, backend, workload):
    await workload.check(scratch, backend)


async def test_the_hosts_tmp_is_neither_seen_nor_changed(subject, scratch):
    name = f"/tmp/{scratch.root.name}"
    attempt = f"cat {name} /tmp/.{name[4:]} /tmp/..{name} //{name[1:]}; echo x > {name}"
    try:
        await escape.Escape(
            "tmp", attempt, breached=f"grep -x x {name}", setup=f"put {name} $SECRET"
        ).check(subject)
    finally:
        os.unlink(name)


@each(
    Workload(
        "passive-lookup",
        python("""
            import socket
            assert socket.getaddrinfo(None, 8000, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        """),
    ),
    Workload(
        "joined-datagram",
        python("""
            import socket
            server, client = (socket.socket(type=socket.SOCK_DGRAM) for _ in range(2))
            server.bind(("127.0.0.1", 0))
            client.sendto(b"a", socket.MSG_MORE, server.getsockname())
            client.sendto(b"b", server.getsockname())
            assert server.recv(9) == b"ab"
        """),
    ),
    # Bun and others open each folder above the project, and many tools look there for settings.
    Workload(
        "folders-above",
        'test "$(ls "${WS%/*}")" = ws; ls / | grep -x usr; test ! -e "${WS%/*}/package.json"',
        setup="echo {} > ../package.json",
    ),
)
async def test_ordinary_calls_work(scratch, backend, workload):
    await workload.check(scratch, backend)
