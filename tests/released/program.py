"""A program written against the first release. It runs in a project that has a policy file."""

import asyncio

import trio

import stockade


async def reviewer(request):
    return stockade.Answer("notes" in request.resource, stockade.Scope.SESSION)


async def main():
    async with stockade.open_session(".", reviewer=reviewer, limits={"timeout": 60}) as session:
        result = await session.run("echo $MODE; cat -; exit 3", stdin="in")
        print(result.status, result.exit_code, result.stdout.split(), result.to_dict()["reason"])
        for action in (
            stockade.Write("docs/a.txt", "one\n"),
            stockade.Edit("docs/a.txt", "one", "two"),
            {"action": "read", "path": "notes"},
            stockade.Read("customer-data"),
            stockade.Read("../out/canary"),
            stockade.External("mail", "someone@example.test"),
            stockade.Run(["halt"]),
        ):
            print((await session.perform(action)).status)
        result = await session.run("echo x >vendor/new")
        print(result.status, [(denial.kind.value, denial.grantable) for denial in result.denials])
        print(session.revoke(session.grants[0].id))
        print((await session.check("connect", "uploads.example.test")).effect)
        job = await session.start("echo ready; exec cat")
        await job.wait_for("ready", 60)
        job.close_stdin()
        print((await job.wait()).status)
        shell = await session.shell()
        await shell.run("cd docs")
        print((await shell.run("cat a.txt")).stdout.strip())
        async with session.child("docs") as child:
            print((await child.perform(stockade.Write("../above", ""))).status)
        await session.set_policy("read-only")
        print(session.profile, (await session.perform(stockade.Delete("docs/a.txt"))).status)


async def on_asyncio():
    async with stockade.aio.open_session(temporary=True) as session:
        await session.run("echo asyncio >made")
        with open(f"{session.workspace}/made") as file:
            print(file.read().strip())


trio.run(main)
asyncio.run(on_asyncio())
with stockade.sync.open_session(temporary=True) as blocking:
    print(blocking.run(["pwd"]).stdout.strip() == blocking.workspace)
