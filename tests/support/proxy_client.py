"""Runs in a sandbox, and speaks to its proxy byte by byte."""

import base64
import os
import re
import socket
import time

PROXY = os.environ.get("HTTPS_PROXY", "")


def parts(proxy=PROXY):
    user, token, port = re.fullmatch(r"http://(\w+):(\w+)@127\.0\.0\.1:(\d+)", proxy).groups()
    return user.encode(), token.encode(), int(port)


def dial(proxy=PROXY):
    connection = socket.create_connection(("127.0.0.1", parts(proxy)[2]), timeout=20)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def head(line, *headers, proxy=PROXY):
    login = base64.b64encode(b":".join(parts(proxy)[:2])).decode()
    lines = [f"{line} HTTP/1.1", "Host: no.test", f"Proxy-Authorization: Basic {login}", *headers]
    return "\r\n".join([*lines, "", ""]).encode()


def exactly(connection, count):
    data = b""
    while len(data) < count:
        more = connection.recv(count - len(data))
        assert more, f"the connection ended after {data}"
        data += more
    return data


def answer(connection):
    """The status and the body of the next response."""
    text = b""
    while not text.endswith(b"\r\n\r\n"):
        text += exactly(connection, 1)
    length = re.search(rb"(?i)content-length: (\d+)", text)
    body = exactly(connection, int(length[1])) if length else b""
    return int(text[9:12]), body.decode()


def ask(data, connection=None):
    connection = connection or dial()
    connection.sendall(data)
    return answer(connection)


def tunnel(target):
    connection = dial()
    status, why = ask(head(f"CONNECT {target}"), connection)
    assert status == 200, why
    return connection


def rest(connection):
    return b"".join(iter(lambda: connection.recv(1 << 16), b""))


def announce(name, text=""):
    with open(f"{name}.new", "w") as file:
        file.write(text)
    os.rename(f"{name}.new", name)


def wait_for(name):
    for _ in range(2000):
        if os.path.exists(name):
            with open(name) as file:
                return file.read()
        time.sleep(0.01)
    raise TimeoutError(name)
