"""A task in the style of SWE-bench: set it up once, then try three fixes and score each apart.

sudo ./prepare /srv/task && python run.py /srv/task
"""

import sys
from pathlib import Path

import stockade

task = Path(sys.argv[1]).resolve()
SET_UP = f"""
    set -e
    echo 'deb [trusted=yes] file:{task}/packages ./' >/etc/apt/sources.list
    apt-get -qq update && apt-get -qq install busybox jq
    ./serve.sh
"""
# A model would write these. Each replaces `map(.price) | add`.
FIXES = ["map(.count) | add", "map(.price * .count) | add", "map(.price * .count) | add // 0"]


def run(session: stockade.sync.Session, command: str) -> str:
    result = session.run(command, timeout=300)
    if not result.ok:
        sys.exit(f"{result.message}\n{result.stdout}{result.stderr}")
    return result.stdout.strip()


with stockade.sync.open_session(
    temporary=True,
    image=task / "root",
    root=True,
    seed=Path(__file__).with_name("project"),
    workdir="/testbed",
    keep_processes=True,
    read=[task / "packages"],
) as session:
    run(session, SET_UP)
    print("before:", run(session, "./check.sh"))
    for fix in FIXES:
        with session.fork() as attempt:
            assert attempt.perform(stockade.Edit("/testbed/total.cgi", "map(.price) | add", fix)).ok
            run(attempt, "./serve.sh")  # a fork has the files, and none of the processes
            print(f"{fix}:", run(attempt, "./check.sh"))
    print("after:", run(session, "./check.sh"))
