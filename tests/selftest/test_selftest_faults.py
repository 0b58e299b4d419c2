"""The self-test passes on the real pipeline, and names each fault that is put into it."""

import re

import numpy as np
import pytest
from typer.testing import CliRunner

import qfleet
from qfleet.cli import selftest, solve  # noqa: F401 (importing a command registers it)
from qfleet.cli.app import app
from qfleet.selftest.checks import check_problem, run_checks
from qfleet.selftest.problems import PROBLEMS
from qfleet_actors import packets
from qfleet_actors.actor import Actor
from qfleet_core.agent import Agent
from qfleet_learner import feed

ENDINGS, PASSENGER, RECALL, INSTRUMENTS = PROBLEMS
REAL_RETURNS, REAL_LOAD = packets.n_step_returns, Actor.load


def failures(problem):
    checks = check_problem(problem, {"learner.device": "cpu"}, serial=True)
    return {check.name for check in checks if not check.passed}


@pytest.mark.slow
def test_the_command_exits_1_and_names_a_time_limit_taken_for_termination(monkeypatch):
    def returns(rewards, terminal, last, gamma, n):
        return REAL_RETURNS(rewards, terminal | last, last, gamma, n)

    monkeypatch.setattr(packets, "n_step_returns", returns)
    result = CliRunner().invoke(app, ["selftest", "--serial"])
    assert result.exit_code == 1
    assert re.search(r"^time limits .* FAILED\ntermination .* ok$", result.stdout, re.MULTILINE)
    assert "3 of 8 checks failed: time limits, n-step returns, extreme units." in result.stdout


@pytest.mark.slow
def test_bootstrapping_beyond_termination_is_caught(monkeypatch):
    def returns(rewards, terminal, last, gamma, n):
        return REAL_RETURNS(rewards, np.zeros_like(terminal), last, gamma, n)

    monkeypatch.setattr(packets, "n_step_returns", returns)
    assert "termination" in failures(ENDINGS)


def test_a_discount_that_is_slightly_wrong_is_caught(monkeypatch):
    def returns(rewards, terminal, last, gamma, n):
        return REAL_RETURNS(rewards, terminal, last, gamma + 0.03, n)

    monkeypatch.setattr(packets, "n_step_returns", returns)
    assert failures(ENDINGS) == {"discount", "time limits"}


@pytest.mark.slow
def test_a_short_window_discounted_like_a_whole_one_is_caught(monkeypatch):
    def returns(rewards, terminal, last, gamma, n):
        sums, discounts, steps = REAL_RETURNS(rewards, terminal, last, gamma, n)
        return sums, (discounts > 0) * gamma**n, steps

    monkeypatch.setattr(packets, "n_step_returns", returns)
    assert failures(PASSENGER) == {"n-step returns"}


@pytest.mark.slow
def test_uncorrected_priorities_are_caught(monkeypatch):
    monkeypatch.setattr(feed, "importance_weights", lambda chances, _: np.ones_like(chances))
    assert failures(PASSENGER) == {"prioritised sampling"}


@pytest.mark.slow
@pytest.mark.parametrize("key", ["network.standardise_observations", "network.scale_values"])
def test_learning_that_depends_on_units_is_caught(key):
    (check,) = check_problem(INSTRUMENTS, {key: False}, serial=True)
    assert not check.passed


@pytest.mark.slow
def test_stacks_that_forget_the_last_frame_are_caught(monkeypatch):
    real = Agent.step
    monkeypatch.setattr(
        Agent, "step", lambda self, frames, first, *rows: real(self, frames, first | True, *rows)
    )
    assert "stacked pixels" in failures(RECALL)


@pytest.mark.slow
def test_actors_that_keep_their_first_weights_are_caught(monkeypatch):
    def load(actor, weights):
        if weights.version == 0:
            REAL_LOAD(actor, weights)

    monkeypatch.setattr(Actor, "load", load)
    assert "weights reach actors" in failures(RECALL)


@pytest.mark.slow
@pytest.mark.usefixtures("forked_workers")
def test_the_real_pipeline_passes_on_ray():
    result = CliRunner().invoke(app, ["selftest"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert result.stdout.count(" ok\n") == 8


@pytest.mark.parametrize(
    ("options", "message"),
    [({"device": "tpu"}, "device=tpu"), ({"serial": True, "address": "auto"}, "without Ray")],
)
def test_bad_options_are_refused_before_ray_starts(options, message):
    with pytest.raises(qfleet.BadInputError, match=message):
        next(run_checks(**options))
