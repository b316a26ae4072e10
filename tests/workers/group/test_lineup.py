import pytest

from batchline.jobs.queue.worker_state import Member
from batchline.workers.group.lineup import line_up

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("free", "size", "expected"),
    [
        ([(1, None)] * 3, 2, "01"),
        ([(2, None), (2, None), (1, None)], 3, "02"),
        ([(2, None), (2, None)], 3, None),
        ([(1, (8, -1)), (1, None), (1, (0, 4))], 3, "210"),
        ([(1, (8, -1)), (1, None), (1, None), (1, (0, 4))], 4, "3120"),
        ([(1, (0, 4)), (1, (0, 4)), (1, None)], 2, "02"),
        ([(1, (0, 4)), (1, (6, -1))], 2, None),
    ],
)
def test_members_line_up_by_their_ranks_and_pins(free, size, expected):
    members = [Member(ranks, 0, {}, id=str(index), pin=pin) for index, (ranks, pin) in enumerate(free)]
    lineup = line_up(members, size, 1)
    assert (lineup and "".join(member.id for member in lineup)) == expected
