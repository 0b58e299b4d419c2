"""Runs the code in docs/ladder.md and docs/solve.md, and looks for the output that they show."""

import re
import shlex
import signal
import sys
from pathlib import Path

import pytest

from qfleet import cli

DOCS = Path(__file__).parents[2] / "docs"
SECTIONS = {
    f"{page}: {section.splitlines()[0]}": blocks
    for page in ("ladder.md", "solve.md")
    for section in (DOCS / page).read_text(encoding="utf-8").split("\n## ")
    if (blocks := re.findall(r"```(sh|python|text)\n(.*?)```", section, re.DOTALL))
}
SHORT_RUN = "stop.env_steps=700 eval.episodes=1 eval.max_episode_steps=5 learner.device=cpu"
SHORT_ATARI_RUN = """
    stop.env_steps=24 actors.count=1 actors.envs_per_actor=1 actors.threads=1
    actors.device=cpu learner.threads=1
    replay.capacity=200 replay.warmup_transitions=8 learner.batch_size=2 learner.prefetch_batches=1
    replay.samples_per_insert=0.5
"""


def shortened(arguments):
    if arguments[0] == "train":
        atari = SHORT_ATARI_RUN if arguments[1] in ("dqn", "apex", "btr") else ""
        return [*arguments, *SHORT_RUN.split(), *atari.split(), "--serial"]
    if "--bins" in arguments or "--temperature" in arguments:
        return [*arguments, "--episodes", "2", "env.kwargs.max_episode_steps=20"]
    return arguments


@pytest.fixture
def run(monkeypatch, capsys):
    def run(line):
        program, *arguments = shlex.split(line)
        assert program == "qfleet"
        monkeypatch.setattr(sys, "argv", [program, *shortened(arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        output = capsys.readouterr()
        assert not ended.value.code, f"{line}\n{output.out}{output.err}"
        return output.out

    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize(
    "section",
    [
        pytest.param(name, marks=[pytest.mark.slow] * ("qfleet train" in str(blocks)))
        for name, blocks in SECTIONS.items()
    ],
)
def test_the_commands_run_and_print_what_is_shown(section, run):
    printed = ""
    for language, code in SECTIONS[section]:
        if language == "sh":
            printed = "".join(map(run, code.splitlines()))
        elif language == "python":
            exec(code, {})
        else:
            assert code.strip() in printed


def test_every_rung_has_commands():
    assert sum(name.startswith("ladder.md") for name in SECTIONS) == 7
