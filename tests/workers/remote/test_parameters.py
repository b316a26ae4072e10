"""What is sent to another engine for tools, thinking, scores and vLLM's parameters, and what is made of its answers."""

import json
from types import SimpleNamespace

import pytest

from batchline.engine.requests import Refusal
from batchline.jobs.protocol.options import JobOptions
from batchline.jobs.protocol.rows import parse_row
from batchline.workers.remote import by_text
from batchline.workers.remote.servers.llama_cpp import LlamaCpp
from batchline.workers.remote.servers.openai import Server
from tests.support.chats import ARGUMENTS, TOOLS

pytestmark = pytest.mark.quick

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0}
OSLO = '{"city": "Oslo", "days": 3}'
NAMED = {"type": "function", "function": {"name": "weather"}}


def row_of(body, url="", server=Server, **options):
    request = parse_row(
        {"custom_id": "a", "url": url, "body": body}, JobOptions(model="m", **options)
    ).request
    exchange = by_text.exchange(server(), "m", request)
    [call] = next(exchange)
    return SimpleNamespace(exchange=exchange, call=call)


def result_of(row, answer):
    with pytest.raises(StopIteration) as end:
        row.exchange.send([row.call.read(json.dumps(answer).encode())])
    return end.value.value


def said(content=None, usage=None, **message):
    return {
        "choices": [{"message": {"content": content, **message}, "finish_reason": "stop"}],
        "usage": usage,
    }


def test_parameters_are_passed_on_under_vllms_names():
    asked = CHAT | {"min_tokens": 2, "allowed_token_ids": [5], "bad_words": ["no"], "prompt_logprobs": 0}
    asked |= {"truncate_prompt_tokens": 9, "reasoning_effort": "low", "thinking_token_budget": 0}
    asked |= {"tools": TOOLS[:1], "tool_choice": NAMED, "parallel_tool_calls": False}
    assert row_of(asked).call.body == asked | {"model": "m"}
    with pytest.raises(Refusal, match="--generation-config works only"):
        row_of(CHAT, generation_config=True)


@pytest.mark.parametrize(
    ("asked", "answer", "problem"),
    [
        ({"min_tokens": 5}, said("a", {"completion_tokens": 4}), "honour min_tokens"),
        ({"truncate_prompt_tokens": 5}, said("a", {"prompt_tokens": 6}), "honour truncate_prompt_tokens"),
        ({"bad_words": ["cat"]}, said("A cat."), "honour bad_words"),
        ({"prompt_logprobs": 0}, said("a"), "honour prompt_logprobs"),
        ({"tools": TOOLS, "tool_choice": "required"}, said("No."), "requires a call"),
        ({"tools": TOOLS, "tool_choice": NAMED}, said(tool_calls=[NAMED]), "does not fit its parameters"),
        ({"tools": TOOLS[1:]}, said(tool_calls=[NAMED]), "does not allow"),
    ],
)
def test_what_a_server_ignores_fails_the_row(asked, answer, problem):
    with pytest.raises(Refusal, match=problem):
        result_of(row_of(CHAT | asked), answer)


def test_calls_thinking_and_prompt_logprobs_come_back():
    ranked = [None, {"7": {"logprob": -1.0, "rank": 2, "decoded_token": "a"}}]
    call = {"name": "weather", "arguments": OSLO}
    answer = said(reasoning="Hm.", tool_calls=[{"function": call}]) | {"prompt_logprobs": ranked}
    [choice] = result_of(row_of(CHAT | {"tools": TOOLS, "tool_choice": NAMED, "prompt_logprobs": 0}), answer)[
        "choices"
    ]
    assert (choice["tool_calls"], choice["reasoning"], choice["prompt_logprobs"]) == ([call], "Hm.", ranked)
    assert choice["finish_reason"] == "tool_calls"
    for opener in ("<think>", ""):  # from a server that parses nothing
        [choice] = result_of(
            row_of(CHAT | {"guided_json": ARGUMENTS}), said(f"{opener}Hm.</think>\n\n{OSLO}")
        )["choices"]
        assert (choice["reasoning"], choice["text"]) == ("Hm.", OSLO)


def test_scores_and_classes_come_back_in_the_order_of_their_inputs():
    ranking = row_of({"text_1": "q", "text_2": ["a", "b"]}, "/v1/score")
    assert (ranking.call.path, ranking.call.body["documents"]) == ("/rerank", ["a", "b"])
    best_first = [{"index": 1, "relevance_score": 0.9}, {"index": 0, "relevance_score": 0.1}]
    assert result_of(ranking, {"results": best_first})["scores"] == [0.1, 0.9]
    pairs = row_of({"text_1": ["p", "q"], "text_2": ["a", "b"]}, "/v1/score")
    assert (pairs.call.path, pairs.call.body["text_1"]) == ("/score", ["p", "q"])
    assert result_of(pairs, {"data": [{"index": 0, "score": 1}, {"index": 1, "score": 2}]})["scores"] == [
        1,
        2,
    ]
    classes = [{"label": "yes", "probs": [0.25, 0.75]}]
    assert result_of(row_of({"input": "a"}, "/v1/classify"), {"data": classes})["classes"] == classes


def test_a_begun_answer_is_taken_out_only_where_the_server_repeats_it():
    begun = {
        "messages": [*CHAT["messages"], {"role": "assistant", "content": "1"}],
        "continue_final_message": True,
    }
    results = [result_of(row_of(begun, server=server), said("11")) for server in (Server, LlamaCpp)]
    assert [result["choices"][0]["text"] for result in results] == ["11", "1"]


def test_a_stop_within_a_schema_is_found_here_and_counts_as_a_cut():
    row = row_of(CHAT | {"guided_json": ARGUMENTS, "stop": ","})
    [choice] = result_of(row, said(OSLO))["choices"]
    assert "stop" not in row.call.body and (choice["text"], choice["finish_reason"]) == (
        '{"city": "Oslo"',
        "length",
    )
