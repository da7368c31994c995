"""Inspect's own checks of a sandbox provider, unmodified, and whole tasks."""

import os

import anyio
import inspect_ai
import pytest
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import bash, bash_session, text_editor
from inspect_ai.util import SandboxUserUnsupportedError, sandbox
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

import stockade.inspect_ai
from support.images import busybox_root

BECOME_ANOTHER_USER = {"test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"}


@pytest.fixture
async def sandbox_env(request):
    if request.node.originalname in BECOME_ANOTHER_USER:
        failures = (SandboxUserUnsupportedError, AssertionError)
        mark = pytest.mark.xfail(reason="it adds a user", raises=failures, strict=True)
        request.node.add_marker(mark)
    provider = registry_find_sandboxenv("stockade")
    environments = await provider.sample_init("checks", None, {})
    yield environments["default"]
    await provider.sample_cleanup("checks", None, environments, False)


def evaluate(scratch, task, *calls, **settings):
    """Run a task with a model that makes these tool calls, and then says `apple`."""
    outputs = [ModelOutput.for_tool_call("mockllm/model", *call) for call in calls]
    outputs.append(ModelOutput.from_content("mockllm/model", "apple"))
    for output in outputs:  # or Inspect would fetch a tokenizer to count
        output.usage = inspect_ai.model.ModelUsage()
    model, logs = get_model("mockllm/model", custom_outputs=outputs), str(scratch.root / "logs")
    (log,) = inspect_ai.eval(task, model=model, log_dir=logs, display="none", **settings)
    assert log.status == "success", log.error
    assert log.results.scores[0].metrics["accuracy"].value == 1
    return log


def task_with(tools, sandbox, **sample):
    samples = [Sample("What is there?", target="apple", **sample)]
    solvers = [use_tools(*tools), generate()]
    return inspect_ai.Task(samples, solver=solvers, scorer=includes(), sandbox=sandbox)


def replies(log):
    messages = [message for message in log.samples[0].messages if message.role == "tool"]
    assert not [message.error for message in messages if message.error]
    return [message.text for message in messages]


def test_a_task_runs_confined_under_its_policy_file(scratch):
    policy = scratch.root / "policy.toml"
    policy.write_text('version = 1\ndefault_profile = "a"\n[profiles.a]\nenv = ["WORD=tree"]\n')
    line = f"cat given.txt; echo $WORD; cat {scratch.outside}/canary"
    task = task_with([bash()], ("stockade", str(policy)), files={"given.txt": "apple "})
    (seen,) = replies(evaluate(scratch, task, ("bash", {"command": line})))
    assert "apple tree" in seen and "stockade: " in seen and scratch.secret not in seen


def test_the_editor_and_the_shell_session_work(scratch):
    log = evaluate(
        scratch,
        task_with([text_editor(), bash_session(wait_for_output=1)], "stockade"),
        ("text_editor", {"command": "create", "path": "/tmp/a.txt", "file_text": "pear\n"}),
        ("bash_session", {"action": "type_submit", "input": "kept=$(cat /tmp/a.txt)"}),
        ("bash_session", {"action": "type_submit", "input": "echo $kept-tree"}),
    )
    assert "pear-tree" in replies(log)[-1]


def test_a_task_names_an_image_and_is_root_in_it(scratch):
    (seed := scratch.root / "seed").mkdir()
    (seed / "seeded").write_text("seeded\n")
    image = busybox_root(scratch.root / "image")
    spec = stockade.inspect_ai.sandbox(image=image, root=True, workdir="/testbed", seed=seed)

    @solver
    def look():
        async def solve(state, generate):
            line = "pwd; id -un; cat seeded a.py /opt/b /etc/set-up; "
            line += "wget -qY off -O- 127.0.0.1:8000/a.py"
            state.metadata["seen"] = (await sandbox().exec(["sh", "-c", line], user="root")).stdout
            return await generate(state)

        return solve

    files = {"/testbed/a.py": "pass\n", "/opt/b": "anywhere\n"}
    setup = "#!/bin/sh\necho installed > /etc/set-up; httpd -p 127.0.0.1:8000 -h /testbed"
    samples = [Sample("What is there?", target="apple", files=files, setup=setup)]
    log = evaluate(
        scratch, inspect_ai.Task(samples, solver=look(), scorer=includes(), sandbox=spec)
    )
    seen = log.samples[0].metadata["seen"]
    assert seen.split() == ["/testbed", "root", "seeded", "pass", "anywhere", "installed", "pass"]
    assert inspect_ai.log.read_eval_log(log.location).eval.sandbox == spec
    assert not (image / "etc/set-up").exists()


@pytest.mark.timeout(900)
def test_many_samples_at_once_are_all_scored(scratch):
    count, arrived = int(os.environ.get("STOCKADE_TEST_SAMPLES", 200)), set()
    everyone = []

    @solver
    def read_once_all_are_open():
        async def solve(state, generate):
            everyone[:] = everyone or [anyio.Event()]
            arrived.add(state.sample_id)
            if len(arrived) == count:
                everyone[0].set()
            await everyone[0].wait()
            state.output.completion = (await sandbox().exec(["cat", "own"])).stdout
            return state

        return solve

    samples = [Sample("Read.", target=f"<{n}>", files={"own": f"<{n}>"}) for n in range(count)]
    task = inspect_ai.Task(
        samples, solver=read_once_all_are_open(), scorer=includes(), sandbox="stockade"
    )
    log = evaluate(scratch, task, max_samples=count, max_sandboxes=count)
    assert log.results.scores[0].scored_samples == count
