"""A stored embedding is numbers or base64, and either is shown as its row asked."""

import base64

import numpy as np
import pytest

from batchline.jobs.protocol.dialects.vendors import bedrock
from batchline.jobs.protocol.endings import Answered, read_ending, write_ending
from batchline.jobs.protocol.responses import embeddings_of
from batchline.jobs.results.row_text import answers_of

NUMBERS = [3.0, -4.0, 0.0]
PACKED = base64.b64encode(np.array(NUMBERS, "<f4").tobytes()).decode()


@pytest.mark.parametrize("stored", [NUMBERS, PACKED])
@pytest.mark.parametrize("shown", [NUMBERS, PACKED])
def test_every_reader_takes_either_form(stored, shown):
    answered = Answered("m", 0, {"id": 1, "embeddings": [stored]}, base64=shown is PACKED)
    _, ending = read_ending(write_ending("openai", answered))
    assert embeddings_of(ending) == [shown]
    assert [one.text for one in answers_of(ending)] == ["An embedding of 3 numbers"]
    assert bedrock.normalised({"inputText": "a"}, ending).result["embeddings"] == [[0.6, -0.8, 0.0]]
