"""torchrun's variables place a rank, but only beside --tensor-parallel."""

import pytest

from service.errors import CannotStart
from service.processes.placement import Placement, read_placement
from service.settings import Settings

TWO = Settings(tensor_parallel=2)
SECOND = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "first.example", "MASTER_PORT": "29500"}


def test_a_server_is_one_rank_only_with_the_flag_and_the_variables():
    assert read_placement(TWO, SECOND) == Placement(1, 2, 0, "first.example", 29500)
    assert read_placement(Settings(), SECOND) is None
    assert read_placement(TWO, {"MASTER_ADDR": "first.example"}) is None
    # Some job runners say this to every process.
    assert read_placement(TWO, SECOND | {"RANK": "0", "WORLD_SIZE": "1"}) is None


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"MASTER_PORT": ""}, "needs MASTER_PORT"),
        ({"WORLD_SIZE": "4"}, "WORLD_SIZE is 4 but --tensor-parallel is 2"),
        ({"RANK": "2"}, "RANK: '2' is not a whole number from 0 to 1"),
    ],
)
def test_variables_that_place_no_rank_are_refused(change, cause):
    with pytest.raises(CannotStart, match=cause):
        read_placement(TWO, SECOND | change)
