"""What a disposable environment and a fork of one cost. Run it as `ci/engine ci/bench ...`."""

import os
import shutil
import subprocess
from pathlib import Path
from time import perf_counter

import stockade
from benchmarks.harness import TRUE, Bench, Contender, Row, bare, compare, measurement, require_ok

_NAME = "stockade-bench.test/busybox"
_FILES, _PER_FOLDER = 50_000, 25


@measurement
async def environment(bench: Bench) -> list[Row]:
    """Open an environment of an unpacked image, and run /bin/true. Only with DOCKER_HOST."""
    if "DOCKER_HOST" not in os.environ:
        return []
    root = bench.new_workspace()
    (root / "bin").mkdir()
    shutil.copy("/bin/busybox", root / "bin/true")
    archive = bench.scratch / "image.tar"
    script = f"tar -C {root} -c . | docker import - {_NAME} && docker save -o {archive} {_NAME}"
    subprocess.run(script, shell=True, check=True, stdout=subprocess.DEVNULL)
    options = {"temporary": True, "image": archive, "root": True, "workdir": "/testbed"}

    async def open_and_run() -> float:
        started = perf_counter()
        async with stockade.open_session(backend=bench.backend, **options) as session:
            require_ok(await session.run(TRUE))
        return perf_counter() - started

    async def beside_another() -> float:
        async with stockade.open_session(backend=bench.backend, **options) as other:
            require_ok(await other.run(TRUE))
            return await open_and_run()

    try:
        return await compare(
            Contender(
                "docker run", bare(["docker", "run", "--rm", "--network=none", _NAME, *TRUE])
            ),
            Contender("open, run, close", open_and_run),
            Contender("the same, beside another", beside_another, target=0.2),
            rounds=20,
        )
    finally:
        subprocess.run(["docker", "rmi", _NAME], check=True, stdout=subprocess.DEVNULL)


@measurement
async def fork(bench: Bench) -> list[Row]:
    """Fork a session that has written 50,000 files, and run /bin/true in the fork."""
    seed = bench.new_workspace()
    for number in range(_FILES):
        folder = seed / f"{number // _PER_FOLDER % 50}/{number // _PER_FOLDER}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.py").write_text(f"value = {number}\n" * 20)

    async def copy() -> float:
        target = Path(f"{seed}-copy")
        elapsed = await bare(["cp", "-a", str(seed), str(target)])()
        shutil.rmtree(target)
        return elapsed

    async def fork_a_new_session() -> float:
        options = {"temporary": True, "seed": seed, "workdir": "/testbed"}
        async with stockade.open_session(backend=bench.backend, **options) as session:
            require_ok(await session.run(TRUE))
            started = perf_counter()
            async with session.fork() as attempt:
                require_ok(await attempt.run(["test", "-s", f"49/1999/{_FILES - 1}.py"]))
                return perf_counter() - started

    return await compare(
        Contender("cp -a", copy), Contender("session.fork", fork_a_new_session, 0.1), rounds=3
    )
