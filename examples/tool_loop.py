"""An agent's tool loop, which asks at the terminal for what the policy does not allow.

    python examples/tool_loop.py WORKSPACE

The model here is a script. Put a call to a real one in its place.
"""

import sys

import trio

import stockade

SCRIPT = [
    ("write", {"path": "hello.py", "content": "print('hello')\n"}),
    ("run", {"command": "python3 hello.py"}),
    ("write", {"path": "../greeting.txt", "content": "hello\n"}),  # outside, so it asks
]


def model(prompt, tools, replies):
    """The next tool call, or None at the end."""
    return SCRIPT[len(replies)] if len(replies) < len(SCRIPT) else None


async def main(workspace):
    async with stockade.open_session(workspace, reviewer=stockade.TerminalReviewer()) as session:
        tools = [tool for tool in session.tools() if tool.availability != "unavailable"]
        replies = []
        while call := model(session.describe(), tools, replies):
            name, arguments = call
            result = await session.perform({**arguments, "action": name})
            replies.append(result.for_model())
            print(name, result.status)


trio.run(main, sys.argv[1])
