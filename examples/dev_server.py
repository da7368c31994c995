"""A development server as a job, and a test against it, both sandboxed. On macOS, opening the
session takes `local_servers=True`."""

import asyncio
import re

import stockade

TEST = """
import sys, urllib.request
assert urllib.request.urlopen(sys.argv[1]).read() == b"Welcome"
"""


async def main():
    async with stockade.aio.open_session(temporary=True) as session:
        await session.perform(stockade.Write("index.html", "Welcome"))
        server = await session.start("python3 -um http.server --bind 127.0.0.1 0")
        ready = await server.wait_for(r"port \d+ ", timeout=30)
        port = re.search(r"port (\d+)", ready.text)[1]
        result = await session.run(["python3", "-c", TEST, f"http://127.0.0.1:{port}/"])
        print("test:", result.status)
        print("server:", (await server.stop()).reason)


asyncio.run(main())
