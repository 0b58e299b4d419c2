import base64
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

import qfleet
from qfleet.cli.train import train as train_command
from qfleet.monitoring.history import History
from qfleet.results.reporting import variants
from qfleet.results.reporting.records import read_records
from recorded_runs import record_run, status_at


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(Path(path).read_text(encoding="utf-8"))
        self.text = " ".join(" ".join(self.texts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)

    def charts(self):
        return [base64.b64decode(link.partition(",")[2]).decode() for link in self.links]


def test_a_page_groups_seeds_shows_what_differs_and_needs_no_other_file(command):
    for seed, last in enumerate([0, 20, 40, 900]):
        record_run(f"runs/slow/seed-{seed}", [950, last], config={"seed": seed})
    record_run("runs/fast", [7], config={"learner.gamma": 0.5, "metrics.port": 9100})
    done = command("report", "runs", "runs/fast", "--out", "out/page.html", "--pngs", "charts")
    assert done.returncode == 0, done.stderr
    page = Page("out/page.html")
    assert "5 runs of 2 configs on 1 environment" in page.text
    assert "slow 30 0 to 900 · 4 runs" in page.text  # the mean is 240, and every best is 950
    assert "Key fast slow learner.gamma 0.5 0.99 Runs" in page.text
    assert [link[:19] for link in page.links] == ["data:image/svg+xml;"] * 4
    pngs = sorted(Path("charts").iterdir())
    assert [png.stem.removeprefix("cartpole-v1-") for png in pngs] == [
        "score-by-steps",
        "score-by-time",
        "throughput",
        "training-score",
    ]
    assert {Image.open(png).format for png in pngs} == {"PNG"}


@pytest.mark.slow
def test_atari_runs_are_pooled_across_games_on_the_human_scale():
    games = {"Pong": (-20.7, 14.6, [0.0, 1.0]), "Breakout": (1.7, 30.5, [0.5, 9.0])}
    for game, (random, human, levels) in games.items():
        for seed, level in enumerate(levels):
            score = random + level * (human - random)
            record_run(f"apex/{game}/{seed}", [score], f"ALE/{game}-v5", {"seed": seed})
    page = Page(qfleet.report("apex"))
    assert "apex 75% 25% to 500% · 4 runs, 2 games" in page.text
    assert "dqn_zoo" in page.text
    assert "no sticky actions" in page.text
    assert "different games" not in page.text


def test_a_fresh_score_is_a_runs_result_even_if_it_is_zero(monkeypatch, capsys):
    folder = record_run("run", [90, 50])
    status = folder.status().model_copy(update={"fresh_score": 0.0})
    folder.write_status(status)
    text = Page(qfleet.report("run")).text
    assert "run 0 1 run" in text
    assert text.endswith("90 50 0")
    monkeypatch.setattr("qfleet.training.train.train", lambda *_, **__: status)
    train_command("cartpole")
    assert "best evaluation 90, and 0 on fresh episodes." in capsys.readouterr().out


def test_games_under_a_short_cap_stay_off_the_human_scale_and_the_page_says_why():
    record_run("short", [-4], "ALE/Pong-v5", {"eval.max_episode_steps": 200})
    page = Page(qfleet.report("short"))
    assert "games are cut off after 800 frames" in page.text
    assert variants.atari_summary(variants.group(read_records(["short"]))[0]) is None


def test_runs_are_found_at_any_depth_and_once_each():
    for place in ("seed-10", "seed-2", "more/seed-1"):
        record_run(f"sweep/config/game/{place}", [1])
    Path("sweep/config/up").symlink_to("..")
    Path("sweep/notes.txt").touch()
    found = [record.location.partition("/game/")[2] for record in read_records(["sweep"])]
    assert found == ["more/seed-1", "seed-2", "seed-10"]


def test_names_and_values_stay_text_and_no_code_is_imported(tmp_path, monkeypatch):
    Path("planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    name, env_id, markup = r"_$\nope{$<b>&", "planted:<i>$_^$\x07-v0", "<script>{{ 7*7 }}</script>"
    record_run(name, [1], env_id, {"env.kwargs": {"<u>": markup}}, "failed", f'"><s>{markup}')
    code = {"network.kind": "planted:Net", "env.wrappers": [{"id": "planted:Wrapper"}]}
    record_run("plain", [], env_id, code, state="starting")
    page = Page(qfleet.report([name, "plain"]))
    assert not page.tags & {"script", "b", "i", "u", "s"}
    for text in (name, env_id, f'env.kwargs.<u> "{markup}" unused', f'"><s>{markup}'):
        assert text in page.text
    for chart in page.charts():
        assert ElementTree.fromstring(chart).tag.endswith("svg")
        assert r"_$\nope{$&lt;b&gt;&amp; (1)" in chart
    assert "planted" not in sys.modules


@pytest.mark.slow
def test_a_live_run_in_a_bucket_and_a_table_share_a_page(bucket):
    record_run(f"{bucket}/reported/seed-0", [5, 6], "FrozenLake-v1", state="running")
    qfleet.solve("FrozenLake-v1", out="table")
    page = Page(qfleet.report([f"{bucket}/reported", "table"]))
    assert "seed-0 FrozenLake-v1 running 0 4,000 40.0 s 100 – 6 6" in page.text
    assert "table FrozenLake-v1 finished" in page.text


def test_a_curve_has_each_evaluation_once_and_none_that_a_resume_rolled_back():
    history = History(record_run("run", [10, 20, 30]), epoch=2)
    history.add(status_at(4, evaluations=2, last_eval_score=20))
    history.add(status_at(7, evaluations=3, last_eval_score=25))
    history.flush()
    series = read_records(["run"])[0].series["last_eval_score"]
    assert series.values.tolist() == [10, 20, 25]
    assert series.env_steps.tolist() == [1000, 3000, 7000]
    assert series.train_seconds.tolist() == [10, 30, 70]


def test_a_seed_that_ends_early_keeps_its_last_score_in_the_mean():
    early, late = np.array([[1, 2], [0, 100]]), np.array([[0, 2, 4], [0, 20, 40]])
    band = variants.band([tuple(early), tuple(late)])
    assert (band.x.tolist(), band.mean.tolist()) == ([1, 2, 4], [5, 60, 70])
    assert band.ends.tolist() == [[0, 20, 40], [10, 100, 100]]
    assert band.complete_until == 2


def test_a_long_curve_is_averaged_down_to_a_few_points():
    x, y = variants.thin(np.arange(20_000.0), np.arange(20_000) % 2)
    assert (len(x), x[0], set(y)) == (200, 49.5, {0.5})


@pytest.mark.parametrize(
    ("runs", "out", "message"),
    [
        ([], "a.html", "at least one run"),
        (["run", "nowhere"], "a.html", "nowhere is not a run folder"),
        (["run"], "run/config.yaml", "should end in .html"),
        (["run"], "s3://bucket/a.html", "written to this machine"),
        (["damaged"], "a.html", "damaged/metrics is damaged"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(runs, out, message):
    record_run("run", [1])
    record_run("damaged", [1]).write("metrics/000002-000000.jsonl", b"{")
    with pytest.raises(qfleet.BadInputError, match=message):
        qfleet.report(runs, out)
    assert not Path("a.html").exists()


def test_without_matplotlib_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(qfleet.BadInputError, match=r'pip install ".\[plots\]"'):
        qfleet.report("run")
