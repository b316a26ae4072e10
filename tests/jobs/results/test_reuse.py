"""--reuse copies an earlier answer, and only to a row that asks for the same."""

import pytest

from tests.support.answering import Answerer, numbered
from tests.support.site import texts


def computed(site, rows, weights="weights", reuse=True, **answering):
    job = site.submit(rows, reuse=reuse, model="m")
    seen = Answerer(site.backend, weights=weights).drain(**answering)
    assert site.client.status(job)["rows"]["reused"] == len(rows) - len(seen)
    return len(seen)


def test_answered_rows_are_copied_whatever_their_id_place_or_dialect(site):
    assert computed(site, numbered(40)) == 40
    body = {"max_tokens": 5, "temperature": 0}
    assert computed(site, [{"prompt": "five", "max_tokens": 5}]) == 1
    assert computed(site, [{"custom_id": "z", "body": {"prompt": "five", "seed": 3} | body}]) == 0
    rows = [{"prompt": "new"}, *(row | {"mine": 1} for row in reversed(numbered(40)))]
    assert computed(site, rows, text=lambda _: "fresh") == 1
    results = site.finish(site.client.list()[0]["id"])
    assert texts(results) == [("new", "fresh"), *((row["prompt"], row["prompt"].upper()) for row in rows[1:])]
    assert [row["request"] for row in results] == rows


@pytest.mark.quick
def test_anything_that_can_change_the_output_changes_the_key(embedded):
    base = {"prompt": "a", "temperature": 1, "seed": 1}
    changes = {
        "prompt": "a ",
        "temperature": 0.9,
        "seed": 0,
        "top_k": 3,
        "top_p": 0.5,
        "min_p": 0.1,
        "max_tokens": 9,
        "n": 2,
        "best_of": 2,
        "echo": True,
        "logprobs": 0,
        "stop": "x",
        "stop_token_ids": [4],
        "ignore_eos": True,
        "presence_penalty": 1,
        "frequency_penalty": 1,
        "repetition_penalty": 2,
        "logit_bias": {"1": 1},
        "guided_choice": ["a"],
        "chat_template_kwargs": {"enable_thinking": False},
    }
    assert computed(embedded, [base]) == 1
    changed = [base | {name: value} for name, value in changes.items()]
    assert computed(embedded, [base, *changed]) == len(changed)
    assert computed(embedded, [base], weights="other") == 1


@pytest.mark.quick
def test_unseeded_failed_and_unmarked_rows_are_never_reused(embedded):
    for _ in range(2):
        assert computed(embedded, [{"prompt": "a", "temperature": 1}] * 3) == 3
        assert computed(embedded, [{"prompt": "b"}], fail=lambda _: True) == 1
    counts = [computed(embedded, [{"prompt": "c"}], reuse=reuse) for reuse in (False, True, False, True)]
    assert counts == [1, 1, 1, 0]
