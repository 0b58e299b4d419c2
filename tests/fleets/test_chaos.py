import pytest

import chaos


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_run_outlives_its_roles_a_freeze_a_raylet_the_gcs_and_redis_and_then_learns():
    strikes = [*chaos.ROLES, "frozen actor", "redis", "raylet", "GCS"]
    seconds, longest_stall = chaos.survive(strikes, brief=True)
    assert list(seconds) == strikes
    assert 0 < longest_stall < chaos.LONGEST_STALL_SECONDS
