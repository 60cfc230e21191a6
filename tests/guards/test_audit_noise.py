"""The audit raises no false alarm, on the first tenth of the benchmark's requests."""

import pytest

from benchmarks.audit_noise import AUDITS, audit


@pytest.mark.full
@pytest.mark.parametrize(("name", "dtype"), AUDITS)
def test_a_healthy_model(tmp_path, name, dtype):
    count = AUDITS[name, dtype] // 10
    gaps, alarms = audit(tmp_path, name, dtype, count)
    assert len(gaps) >= count
    assert alarms == 0
