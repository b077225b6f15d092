import pytest
from flow_programs import outcome, source_of

QUICK = 8


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= QUICK)) for seed in range(100)]
)
def test_a_random_program_is_never_wrong(seed):
    verdict = outcome(seed)
    assert not verdict.startswith("wrong"), f"{verdict}\n{source_of(seed)}"
