import pytest

import chaos


@pytest.mark.timeout(600)
def test_a_run_outlives_every_role_a_node_and_redis_and_then_reaches_its_pass_mark():
    strikes = [*chaos.ROLES, "redis", "node"]
    assert list(chaos.survive(strikes)) == strikes
