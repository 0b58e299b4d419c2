"""`qfleet train` as a Ray job, sent through the Jobs API."""

import asyncio
import logging
import secrets
import shlex
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

import aiohttp
from ray.exceptions import AuthenticationError
from ray.job_submission import JobStatus, JobSubmissionClient

from qfleet.cloud.upload import Upload, survey
from qfleet.ray_internals import job_client
from qfleet.runs.storage import transfer_seconds
from qfleet.settings import presets
from qfleet.settings.sources import load_config
from qfleet_core.errors import BadInputError, TrainingError
from qfleet_core.patching import environment

_REDIS_FILE = ".qfleet-redis"
"""Ray lists and logs a job's command and variables, so the URL travels as a file."""
_SAVE_SECONDS = 120
"""What `ray job stop` leaves the trainer for its last checkpoint, in place of three."""
_ANSWER_SECONDS = 60.0
_ASK_EVERY_SECONDS = 30.0


class TokenRefusedError(BadInputError):
    """The cluster answers, but not to this token."""


def _seconds_for(sent_bytes: int) -> float:
    return _ANSWER_SECONDS + transfer_seconds(sent_bytes)


@dataclass(frozen=True)
class Job:
    upload: Upload
    command: list[str]
    redis_url: str | None = field(repr=False)

    @property
    def entrypoint(self) -> str:
        redis = f'QFLEET_REDIS="$(cat {_REDIS_FILE})" && export QFLEET_REDIS && '
        return f"{redis if self.redis_url else ''}exec {shlex.join(self.command)}"


def prepare(
    config: str, overrides: Sequence[str], out: str, redis_url: str | None, from_run: str | None
) -> Job:
    """Checks what can be checked here. The job carries the current folder, or the config's."""
    options = ["--address", "auto", "--out", _lasting("--out", out)]
    options += ["--from", _lasting("--from", from_run)] if from_run else []
    load_config(config, overrides)
    folder, file = Path.cwd().resolve(), None
    if config not in presets.names() and (path := Path(config).expanduser()).is_file():
        file = path.parent.resolve() / path.name
        folder = folder if file.is_relative_to(folder) else file.parent
        config = f"./{file.relative_to(folder).as_posix()}"
    command = ["python", "-m", "qfleet", "train", *options, "--", config, *overrides]
    return Job(survey(folder, file), command, redis_url)


def _lasting(option: str, run: str) -> str:
    if not (PurePosixPath(run).is_absolute() or run.startswith(("s3://", "gs://"))):
        raise BadInputError(
            f"{option} {run} would be inside the job's scratch copy of this folder. Give an s3:// "
            "or gs:// URL, or an absolute path on the cluster's head."
        )
    return run


class JobServer:
    def __init__(self, address: str) -> None:
        parts = urlsplit(address)
        if parts.scheme not in ("http", "https") or parts.username or parts.password:
            raise BadInputError(
                "--address should be the cluster's Jobs API, such as http://127.0.0.1:8265. "
                "The token goes in RAY_AUTH_TOKEN or ~/.ray/auth_token."
            )
        self._address = address
        logging.getLogger("ray.dashboard").setLevel(logging.ERROR)
        # Ray would let these two win over the address that was asked for.
        unset = {"RAY_ADDRESS": "", "RAY_API_SERVER_ADDRESS": ""}
        with self._explained(), environment(unset):
            self._client: JobSubmissionClient = job_client(address, _seconds_for)
        self.has_a_job()  # a wrong token is said now

    def has_a_job(self) -> bool:
        with self._explained():
            return not all(job.status.is_terminal() for job in self._client.list_jobs())

    def submit(self, job: Job) -> str:
        """Gives the job's id."""
        with tempfile.TemporaryDirectory() as scratch, self._explained():
            archive = Path(scratch) / "job.zip"
            job.upload.pack(archive, {_REDIS_FILE: job.redis_url} if job.redis_url else {})
            variables = {"RAY_JOB_STOP_WAIT_TIME_S": str(_SAVE_SECONDS)}
            return self._client.submit_job(
                entrypoint=job.entrypoint,
                submission_id=f"qfleet-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}",
                runtime_env={"working_dir": str(archive), "env_vars": variables},
            )

    def follow(self, job_id: str, write: Callable[[str], object]) -> int:
        """Passes on the job's output until it ends, and gives its exit code."""

        async def relay() -> None:
            async for text in self._client.tail_job_logs(job_id):
                write(text)

        async def relay_while_answered() -> None:
            """A quiet job and a dead tunnel look alike from the log."""
            relaying = asyncio.create_task(relay())
            while not (await asyncio.wait([relaying], timeout=_ASK_EVERY_SECONDS))[0]:
                await asyncio.to_thread(self._client.get_job_info, job_id)
            relaying.result()

        try:
            asyncio.run(relay_while_answered())
            info = self._client.get_job_info(job_id)
            if not info.status.is_terminal():
                raise ConnectionError("the log was closed")
        except (OSError, RuntimeError, aiohttp.ClientError) as error:
            raise TrainingError(
                f"Lost touch with {self._address} ({error}). Job {job_id} may still be running."
            ) from None
        if info.status == JobStatus.SUCCEEDED:
            return 0
        if info.status == JobStatus.STOPPED:  # Ray keeps no code for a job that it has signalled
            return 128 + signal.SIGTERM
        if info.driver_exit_code is None:
            raise TrainingError(f"Job {job_id} failed: {info.message}")
        return info.driver_exit_code if info.driver_exit_code > 0 else 128 - info.driver_exit_code

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except AuthenticationError:
            raise TokenRefusedError(
                f"{self._address} wants the cluster's token. Put it in RAY_AUTH_TOKEN or in "
                "~/.ray/auth_token."
            ) from None
        except (OSError, RuntimeError) as error:
            raise BadInputError(
                f"--address {self._address} takes no job. {error} For a cloud cluster, "
                "`ray dashboard CLUSTER.yaml` opens the tunnel."
            ) from None
