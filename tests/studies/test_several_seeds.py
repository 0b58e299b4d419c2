from concurrent.futures import ThreadPoolExecutor

import pytest

import qfleet
from qfleet.results.reporting.records import read_records
from qfleet.results.reporting.variants import group
from qfleet.studies.seeds import parse_seeds
from servers import wait_for

SHORT = {"learner.threads": 1, "stop.env_steps": 800, "eval.episodes": 2}
SHORT |= {"eval.every_env_steps": 200, "stop.score": None}


def train(seeds, overrides=SHORT, **options):
    return qfleet.train_seeds(
        "cartpole", overrides, seeds=seeds, out="runs", serial=True, progress=False, **options
    )


def q_values(run):
    return qfleet.load_policy(run, "latest").q_values([0.1, 0, 0, 0]).tolist()


def test_each_seed_is_the_run_that_it_would_be_alone_and_a_report_groups_them():
    train([3, 10])
    qfleet.train("cartpole", SHORT | {"seed": 10}, out="alone", serial=True, progress=False)
    assert q_values("runs/seed-10") == q_values("alone") != q_values("runs/seed-3")
    (variant,) = group(read_records(["runs"]))
    assert [record.settings["seed"] for record in variant.records] == [3, 10]


def test_the_same_call_skips_finished_seeds_and_resumes_the_rest():
    first = train([0, 1], callback=lambda status: status.run.endswith("1"))
    assert [status.state for status in first] == ["finished", "stopped"]
    again = train([0, 1, 2])
    assert [(status.state, status.epoch) for status in again] == [
        ("finished", 1),
        ("finished", 2),
        ("finished", 1),
    ]


def test_the_callback_stops_one_seed_and_qfleet_stop_stops_them_all():
    seen = []

    def watch(status):
        seen.append(status.run)
        return status.run.endswith("0")

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(
            train, [0, 1, 2], SHORT | {"stop.env_steps": None, "stop.seconds": 120}, callback=watch
        )
        wait_for(lambda: running.done() or (seen and seen[-1].endswith("1")))
        wait_for(lambda: qfleet.read_status(seen[-1]).live)
        qfleet.stop(seen[-1])
    assert [status.state for status in running.result()] == ["stopped", "stopped"]


def test_a_seed_that_fails_does_not_hold_up_the_others():
    def fail_the_first(status):
        if status.run.endswith("0"):
            raise qfleet.TrainingError("Broken.")

    with pytest.raises(qfleet.TrainingError, match=r"Seed 0 failed\. Broken\."):
        train([0, 1], callback=fail_the_first)
    assert [qfleet.read_status(f"runs/seed-{n}").state for n in (0, 1)] == ["failed", "finished"]


def test_on_a_redis_board_a_seed_is_named_after_its_folder(redis):
    train([0], redis=redis.url)
    assert qfleet.read_status("runs-seed-0", redis=redis.url).state == "finished"
    assert train([0])[0].run.endswith("runs/runs-seed-0")


def test_seeds_are_lists_and_ranges():
    assert parse_seeds("7, 0-2,10") == [7, 0, 1, 2, 10]


@pytest.mark.parametrize("text", ["", "1,,2", "-1", "3-1", "1.5", "0,0", "0-99999999999"])
def test_bad_seeds_are_refused(text):
    with pytest.raises(qfleet.BadInputError, match="--seeds"):
        train(parse_seeds(text))


def test_seeds_are_refused_beside_a_seed_and_inside_a_single_run():
    with pytest.raises(qfleet.BadInputError, match="seed=4 cannot"):
        train([0], ["seed=4"])
    qfleet.solve("FrozenLake-v1", out="runs")
    with pytest.raises(qfleet.BadInputError, match="holds a single run"):
        train([0])
