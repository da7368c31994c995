"""A temporary workspace, and a child session that can change only one folder of it."""

import stockade

with stockade.sync.open_session(temporary=True) as session:
    session.perform(stockade.Write("docs/index.md", "# Draft\n"))
    with session.child("docs", approval="never") as writer:
        print("in docs:", writer.run("echo More >> index.md").status)
        print("above it:", writer.perform(stockade.Write("../setup.py", "")).status)
    print(session.perform(stockade.Read("docs/index.md")).content, end="")
