import pytest
from random_programs import failures


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 40))]
)
def test_a_random_program_matches_pytorch_at_other_sizes_and_values(seed):
    assert list(failures(seed)) == []
