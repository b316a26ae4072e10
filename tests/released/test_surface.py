"""A program written against a release keeps working."""

import json
from pathlib import Path

import pytest

from tests.released.surface import describe_surface

RELEASES = sorted(Path(__file__).parent.glob("*/surface.json"))


@pytest.mark.parametrize("recorded", RELEASES, ids=lambda path: path.parent.name)
def test_every_released_command_flag_setting_route_and_method_still_exists(embedded, recorded):
    released = set(json.loads(recorded.read_text()))
    assert {"command batchline schedule add", "route PUT /api", "method retry(job at 1)"} <= released
    assert sorted(released - describe_surface(embedded)) == []
