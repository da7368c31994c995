"""`stockade.fleet` on a real scheduler and two worker processes, on loopback."""

import os
import signal
import time

import dask
import psutil
import pytest
from distributed import Client, LocalCluster, wait
from frameworks import episodes

import stockade
from support.processes import living

SECRET = "made-up-on-the-worker"


@pytest.fixture(scope="module")
def client(scratch):
    settings = {"dashboard_address": None, "local_directory": scratch.root / "dask"}
    workers = {"n_workers": 2, "threads_per_worker": 2, "env": {"FORGE_TOKEN": SECRET}}
    with (
        LocalCluster(host="127.0.0.1", scheduler_port=0, **settings, **workers) as cluster,
        Client(cluster) as client,
    ):
        client.run(episodes.count_proofs)
        yield client


def until(condition):
    deadline = time.monotonic() + 300
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def test_equal_tasks_are_separate_episodes_and_each_worker_proves_itself_once(client, scratch):
    line = f"ls; touch left; cat {scratch.outside}/canary; echo end"
    outcomes = client.gather(
        stockade.fleet.map(client, episodes.blocking, [line] * 8, temporary=True)
    )
    for outcome in outcomes:
        assert outcome.value[:3] == ("end\n", outcome.backend, outcome.policy_version)
        assert not os.path.exists(outcome.value[3])
    assert len({outcome.value[3] for outcome in outcomes}) == 8
    assert len({outcome.worker for outcome in outcomes}) == 2
    assert list(client.run(episodes.proved).values()) == [[outcomes[0].backend]] * 2


def test_an_async_episode_has_the_seed_and_the_workers_own_secret(client, scratch, monkeypatch):
    monkeypatch.setenv("FORGE_TOKEN", "made-up-on-the-client")
    (scratch.workspace / "given").write_text("seeded\n")
    options = stockade.SessionOptions(temporary=True, env=["FORGE_TOKEN"])
    (future,) = stockade.fleet.map(
        client,
        episodes.awaiting,
        iter(["cat given; echo $FORGE_TOKEN"]),
        options,
        seed=scratch.workspace,
    )
    assert future.result().value == f"seeded\n{SECRET}\n"


def test_dask_retries_an_episode_in_a_clean_session(client, scratch):
    def once(name, **more):
        tasks = [scratch.root / name]
        return stockade.fleet.map(client, episodes.failing_once, tasks, temporary=True, **more)[0]

    assert once("retried", retries=1).result().value == ""
    with pytest.raises(RuntimeError, match="once"):
        once("not-retried").result()


def test_wrong_options_fail_before_anything_is_sent(client):
    with pytest.raises(stockade.PolicyError, match="hots"):
        stockade.fleet.map(client, episodes.blocking, ["true"], temporary=True, hots=["a.test"])


@pytest.mark.parametrize("episode", [episodes.blocking, episodes.awaiting])
def test_a_worker_without_the_backend_is_named(client, episode):
    (future,) = stockade.fleet.map(client, episode, ["true"], temporary=True, backend="seatbelt")
    with pytest.raises(stockade.Unavailable, match=r"worker . \(tcp://127.0.0.1:.* ran nothing"):
        future.result()


def test_a_worker_whose_sandbox_is_breached_runs_nothing(client, scratch):
    address, pid = client.run(os.getpid).popitem()
    client.run(episodes.count_proofs, pid)
    markers = [scratch.root / f"ran-{number}" for number in range(2)]
    for marker in markers:
        with dask.annotate(workers=[address]):
            (future,) = stockade.fleet.map(
                client, episodes.failing_once, [marker], temporary=True, backend="linux-landlock"
            )
        with pytest.raises(stockade.Unavailable, match=f"{address}.*leak: The attempt worked"):
            future.result()
    assert not any(marker.exists() for marker in markers)
    assert client.run(episodes.proved)[address].count("linux-landlock") == 1


def test_every_episode_has_one_result_and_nothing_is_left_when_a_worker_is_killed(client, scratch):
    (folder := scratch.root / "notes").mkdir()
    options = {"temporary": True, "keep_processes": True, "read": [folder]}
    futures = stockade.fleet.map(client, episodes.held_in(folder), range(6), **options)

    def started():
        return [(*map(int, note.name.split(".")[:2]), note) for note in folder.glob("[0-9]*")]

    until(lambda: len(started()) == 4)
    workers = [psutil.Process(pid) for pid in client.run(os.getpid).values()]
    doomed = workers[0].pid
    lost = [task for task, pid, _ in started() if pid == doomed]
    sandboxed = [each for worker in workers for each in worker.children(recursive=True)]
    assert len(lost) == 2
    assert [*map(line_of, sandboxed)].count("sleep 777") == 4
    os.kill(doomed, signal.SIGKILL)
    (folder / ".go").touch()

    wait(futures)
    assert [future.result().value for future in futures] == [(task, "") for task in range(6)]
    assert sorted(task for task, *_ in started()) == sorted([*range(6), *lost])
    until(lambda: not any(os.path.exists(note.read_text()) for *_, note in started()))
    client.shutdown()
    until(lambda: not living(sandboxed))
    assert "sleep 777" not in map(line_of, psutil.process_iter())


def line_of(process):
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""
