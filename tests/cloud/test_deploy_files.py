"""Each deployment file against its owner's schema, and against what the docs promise of it."""

import json
import os
import re
import shutil
import site
import stat
import subprocess
import sys
import sysconfig
import urllib.request
import venv
from contextlib import closing
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families
from ray.autoscaler._private.util import prepare_config, validate_config
from ray_head import ROOT

from qfleet.monitoring.prometheus import MetricsServer
from qfleet.runs.status import METRICS, Status
from qfleet.settings.sources import load_config
from qfleet_core.config_sections import MetricsConfig
from servers import program

DEPLOY = ROOT / "deploy"
COMPOSE_FILES = [ROOT / "docker-compose.yml", DEPLOY / "compose.gpu.yml"]


def read(path):
    return yaml.safe_load(path.read_text())


def test_the_compose_files_pass_the_compose_schema():
    line = [sys.executable, "-m", "check_jsonschema", "--builtin-schema", "vendor.compose-spec"]
    assert subprocess.run([*line, *COMPOSE_FILES]).returncode == 0


def test_compose_publishes_on_loopback_pins_images_and_holds_no_secret():
    for name, service in read(COMPOSE_FILES[0])["services"].items():
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", [])), name
        assert "build" in service or re.search(r":v?\d+\.\d+\.\d+", service["image"]), name
        assert service["healthcheck"]["test"], name
        for key, value in service.get("environment", {}).items():
            assert "${" in value or not re.search("TOKEN|PASSWORD|AUTH|REDIS", key), key
        for volume in service.get("volumes", []):
            assert not volume.startswith(".") or (ROOT / volume.split(":")[0]).is_dir()


def test_secrets_are_random_private_and_never_overwritten():
    script, file = DEPLOY / "make-secrets.sh", Path(".env")
    subprocess.run(["sh", script], check=True)
    secrets = dict(line.split("=") for line in file.read_text().split())
    assert set(secrets) == set(re.findall(r"\$\{(\w+):\?", COMPOSE_FILES[0].read_text()))
    assert [len(secret) for secret in set(secrets.values())] == [64] * 3
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert subprocess.run(["sh", script]).returncode == 1
    assert secrets["RAY_AUTH_TOKEN"] in file.read_text()
    assert {".env", "/.env"} & set((ROOT / ".gitignore").read_text().split())


@pytest.mark.parametrize(("cloud", "spot"), [("aws", "spot"), ("gcp", "SPOT")])
def test_a_launcher_file_passes_rays_checks_and_rents_spot_workers_from_zero(cloud, spot):
    config = prepare_config(read(DEPLOY / f"{cloud}.yaml"))
    validate_config(config)
    head = config["available_node_types"].pop(config["head_node_type"])
    (worker,) = config["available_node_types"].values()
    assert spot not in json.dumps(head)
    assert spot in json.dumps(worker)
    assert (worker["min_workers"], config["auth_mode"]) == (0, "token")
    assert "0.0.0.0" not in json.dumps(config)
    assert "pip install" not in json.dumps(config)  # Ray's defaults would fetch a nightly Ray
    actors = load_config("btr", ["env.id=ALE/Pong-v5"]).actors
    assert head["resources"]["CPU"] >= actors.count * actors.threads


@pytest.mark.parametrize("cloud", ["aws", "gcp"])
def test_a_launchers_machines_share_one_zone_in_the_region_of_the_pages_bucket(cloud):
    provider = read(DEPLOY / f"{cloud}.yaml")["provider"]
    assert re.fullmatch(rf"{provider['region']}-?[a-z]", provider["availability_zone"])
    making = {"aws": "aws s3 mb .* --region", "gcp": "gcloud storage buckets create .* --location"}
    page = (ROOT / "docs/cloud.md").read_text()
    assert re.findall(rf"{making[cloud]}[ =](\S+)", page) == [provider["region"]]


def test_gcps_machines_use_no_image_family_older_than_the_supported_one():
    """Google has withdrawn the families before CUDA 12.9 and driver 580."""
    for node in read(DEPLOY / "gcp.yaml")["available_node_types"].values():
        image = node["node_config"]["disks"][0]["initializeParams"]["sourceImage"]
        cuda, driver = re.search(r"/family/common-cu(\d+)-.*-nvidia-(\d+)$", image).groups()
        assert int(cuda) >= 129
        assert int(driver) >= 580


def test_the_image_looks_for_the_driver_where_gke_mounts_it():
    text = (DEPLOY / "Dockerfile").read_text().replace("\\\n", "")
    (line,) = re.findall(r"^ENV (.*)", text, re.MULTILINE)
    variables = dict(pair.split("=") for pair in line.split())
    assert "/usr/local/nvidia/lib64" in variables["LD_LIBRARY_PATH"].split(":")
    assert variables["PATH"].split(":") == ["$PATH", "/usr/local/nvidia/bin"]


@pytest.mark.slow
def test_what_the_image_and_the_cloud_machines_get_is_enough_to_install():
    """Runs the Dockerfile's install, offline, over the libraries that these tests run on."""
    kept = [line[1:] for line in (ROOT / ".dockerignore").read_text().split() if line[0] == "!"]
    sources = [path.relative_to(ROOT) for pattern in kept for path in ROOT.glob(pattern)]
    for cloud in ("aws", "gcp"):
        mounts = read(DEPLOY / f"{cloud}.yaml")["file_mounts"]
        assert mounts == {f"~/qfleet/{s.parts[0]}": s.parts[0] for s in sources}
    for source in sources:
        Path("context", source).parent.mkdir(parents=True, exist_ok=True)
        copy = shutil.copytree if (ROOT / source).is_dir() else shutil.copy
        copy(ROOT / source, Path("context", source))

    venv.create(target := Path("venv").resolve())
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": target}))
    libraries = [path for path in sys.path if path.endswith("-packages")]
    (packages / "libraries.pth").write_text("\n".join({*libraries, *site.getsitepackages()}))
    (line,) = re.findall(r"RUN (.*install\.sh.*)", (DEPLOY / "Dockerfile").read_text())
    env = {
        "PATH": f"{target}/bin:{os.defpath}",
        "DEVICE": "cpu",
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "1",
        "PIP_NO_DEPS": "1",
        "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this one backwards
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    }
    subprocess.run(line.replace("/opt/qfleet", "context"), shell=True, env=env, check=True)

    shutil.rmtree("context")
    presets = subprocess.run([target / "bin/qfleet", "presets"], env=env, capture_output=True)
    assert b"cartpole" in presets.stdout
    installed = {path.parent.name for path in packages.glob("*/py.typed")}
    assert installed == {
        "qfleet",
        *(f"qfleet_{p}" for p in ("actors", "core", "learner", "replay")),
    }


def test_promtool_passes_the_config_and_a_test_of_every_alert():
    promtool, tests = program("promtool"), Path(__file__).with_name("alert_cases.yml")
    for check in (
        ["check", "config", DEPLOY / "prometheus/prometheus.yml"],
        ["test", "rules", tests],
    ):
        assert subprocess.run([promtool, *check]).returncode == 0
    (group,) = read(DEPLOY / "prometheus/alerts.yml")["groups"]
    cases = [case for test in read(tests)["tests"] for case in test["alert_rule_test"]]
    fired = {case["alertname"] for case in cases if case.get("exp_alerts")}
    assert fired == {rule["alert"] for rule in group["rules"]}


def test_dashboards_alerts_and_docs_name_only_metrics_that_exist(full_page):
    families = list(text_string_to_metric_families(full_page))
    exported = {sample.name for family in families for sample in family.samples}
    assert len(exported) > len(METRICS)
    for file in [*DEPLOY.glob("grafana/dashboards/*.json"), DEPLOY / "prometheus/alerts.yml"]:
        assert set(re.findall(r"qfleet_\w+", file.read_text())) <= exported, file
    page = (ROOT / "docs/monitoring.md").read_text()
    assert set(re.findall(r"qfleet_\w+", page)) == exported


def test_every_metric_passes_promtool_the_gpus_included(full_page):
    lint = subprocess.run([program("promtool"), "check", "metrics"], input=full_page, text=True)
    assert lint.returncode == 0


@pytest.fixture
def full_page():
    """`/metrics` for a status in which every number is known."""
    numbers = dict.fromkeys(METRICS, 1)
    by_role = {name: {"actor": 1} for name in ("busy_seconds", "waiting_seconds", "restarts")}
    status = Status(run="r", env_id="e", **numbers | by_role)
    with closing(MetricsServer(MetricsConfig())) as server:
        server.show(status)
        with urllib.request.urlopen(server.url) as page:
            return page.read().decode()
