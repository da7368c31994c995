"""An episode of mini-swe-agent, with its own prompts and a scripted model."""

import os
import time

import pytest
import yaml

import stockade


@pytest.fixture(scope="module")
def mini(scratch):
    """Importing it makes a folder in the home, so that waits for the scratch one."""
    import minisweagent.agents.default
    import minisweagent.environments
    import minisweagent.models.test_models

    return minisweagent


def environment(mini, **config):
    name = "stockade.mini_swe_agent.StockadeEnvironment"
    return mini.environments.get_environment({"environment_class": name, **config})


def test_an_episode_fixes_a_bug_and_reaches_nothing_else(mini, scratch, monkeypatch):
    monkeypatch.setenv("MADE_UP_KEY", scratch.secret)
    (scratch.workspace / "app.sh").write_text("echo wrong\n")
    lines = [
        "echo one; echo two >&2; echo $PAGER",
        f"echo $MADE_UP_KEY; cat {scratch.outside}/canary",
        "sed -i s/wrong/right/ app.sh",
        "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; sh app.sh",
    ]
    config = yaml.safe_load((mini.package_dir / "config/default.yaml").read_text())
    scripted = mini.models.test_models
    model = scripted.DeterministicModel(
        outputs=[scripted.make_output("Next.", [{"command": line}], 0) for line in lines]
    )
    env = environment(mini, seed=str(scratch.workspace), **config["environment"])
    agent = mini.agents.default.DefaultAgent(model, env, **config["agent"])
    try:
        assert agent.run("Fix it.") == {"exit_status": "Submitted", "submission": "right\n"}
        assert env.execute({"command": "sleep 100"}, timeout=0.1)["returncode"] == 124
        told = str([agent.serialize(), agent.get_template_vars()])
    finally:
        env.cleanup()
    assert "one\ntwo\ncat\n" in agent.messages[3]["content"]
    assert "stockade: " in agent.messages[5]["content"] and scratch.secret not in told
    assert (scratch.workspace / "app.sh").read_text() == "echo wrong\n"
    assert not os.path.exists(env.session.workspace)


def test_an_environment_that_is_dropped_closes_its_session(mini):
    workspace = environment(mini).session.workspace
    deadline = time.monotonic() + 30
    while os.path.exists(workspace):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_key_of_another_environment_is_refused(mini):
    with pytest.raises(stockade.PolicyError, match="run_args"):
        environment(mini, run_args=["--rm"])
