"""What a new user tries first gets a message that says what to do instead."""

import pytest

from batchline.jobs import Refused

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("arguments", "ending"),
    [
        (["submit", "--max-tokens", "4"], "No such option '--max-tokens'. Write --set max_tokens=VALUE."),
        (["schedule", "add", "--temperature=1"], "Write --set temperature=VALUE."),
        (["submit", "--schema", "ticket.json"], "Write --set guided_json=@FILE."),
        (["status", "--max-tokens", "4"], "No such option '--max-tokens'."),
        (["submit", "--documnets"], "Did you mean '--documents'?"),
    ],
)
def test_a_parameter_that_is_tried_as_a_flag_points_to_set(embedded, arguments, ending):
    assert embedded.cli(*arguments, code=2).stderr.rstrip().endswith(ending)


def test_a_row_with_no_prompt_is_shown_with_only_its_own_fields(embedded):
    file = embedded.file([{"question": "What is 2 plus 2?", "answer": "4"}])
    said = embedded.cli("submit", file, "--model", "any", "--set", "max_tokens=4", code=2).stderr
    assert "its fields are 'question', 'answer'. To make prompts" in said


def test_a_parameter_that_is_tried_as_a_keyword_points_to_set(embedded):
    with pytest.raises(Refused, match=r"max_tokens is neither .* Parameters go in set"):
        embedded.client.run([{"prompt": "Hello"}], model="any", max_tokens=4)
