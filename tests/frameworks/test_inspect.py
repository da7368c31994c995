"""Inspect's own checks of a sandbox provider, unmodified, and one whole task."""

import inspect_ai
import pytest
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import SandboxUserUnsupportedError
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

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


def test_a_task_runs_confined_under_its_policy_file(scratch):
    policy = scratch.root / "policy.toml"
    policy.write_text('version = 1\ndefault_profile = "a"\n[profiles.a]\nenv = ["WORD=tree"]\n')
    line = f"cat given.txt; echo $WORD; cat {scratch.outside}/canary"
    outputs = [
        ModelOutput.for_tool_call("mockllm/model", "bash", {"command": line}),
        ModelOutput.from_content("mockllm/model", "apple"),
    ]
    for output in outputs:  # or Inspect would fetch a tokenizer to count
        output.usage = inspect_ai.model.ModelUsage()
    task = inspect_ai.Task(
        [Sample("What is in given.txt?", target="apple", files={"given.txt": "apple "})],
        solver=[use_tools(bash()), generate()],
        scorer=includes(),
        sandbox=("stockade", str(policy)),
    )
    model = get_model("mockllm/model", custom_outputs=outputs)
    (log,) = inspect_ai.eval(task, model=model, log_dir=str(scratch.root / "logs"), display="none")
    assert log.status == "success", log.error
    (seen,) = [message.text for message in log.samples[0].messages if message.role == "tool"]
    assert "apple tree" in seen and "stockade: " in seen and scratch.secret not in seen
    assert log.results.scores[0].metrics["accuracy"].value == 1
