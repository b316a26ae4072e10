"""Work out which rows are the same, and what they were answered before, for --reuse."""

from collections.abc import Iterable
from datetime import date
from typing import Any, NamedTuple

from sqlalchemy import select

from ...engine.requests import Request, stated_fields
from ...engine.requests.tasks import Classify, Embed, Generate, GenerateOrPool, ScoreLabels, ScorePairs
from ...storage.database import Database
from ...storage.tables import answers
from ..protocol.dialects import native
from ..protocol.json_codec import digest

LOOKUP_KEYS = 1000
# A pruned answer's key is the full answer's and then this. The full one will do in its place, but never the reverse.
_PRUNED = b"pruned"
_DEFAULT_LIMIT = 256  # as stored keys spell any default max_tokens of a plain row
# Stored keys list these fields in this order. Any other field comes after them, and needs no place here.
_ORDER = """
    prompts messages images template_options max_tokens fit_context temperature top_k top_p min_p presence_penalty
    frequency_penalty repetition_penalty logit_bias seed n best_of echo logprobs stop stop_token_ids ignore_eos grammar
    add_bos min_tokens allowed_token_ids bad_words prompt_logprobs truncate_prompt_tokens truncation_side
    checkpoint_defaults reasoning_effort thinking_token_budget separate_reasoning tools tool_choice allowed_tools
    parallel_tool_calls labels classify queries use_activation embed dimensions text_spans
"""
_PLACES = {name: place for place, name in enumerate(_ORDER.split())}
# How stored keys spell these tasks. Any other is spelt by its name.
_TASK_FIELDS: dict[type, dict[str, int]] = {
    Generate: {},
    GenerateOrPool: {},
    ScoreLabels: {"max_tokens": 0},
    ScorePairs: {"max_tokens": 0},
    Embed: {"max_tokens": 0, "embed": True},
    Classify: {"max_tokens": 0, "classify": True},
}


class StoredAnswer(NamedTuple):
    """Hold a Result as JSON, and the latest job that used it."""

    result: bytes
    job_id: str


def describe_weights(fingerprint: str, precision: str, dated: bool, corrections: str) -> str:
    """Spell all that decides a row's output, apart from the row."""
    return f"{fingerprint} {precision} {date.today() if dated else ''}{corrections}"


def answer_key(weights: str, request: Request, seeded: bool) -> bytes | None:
    """Make the key of a request's answer, or None if it is sampled with no seed, and so should differ each time."""
    if request.sampling.is_random and not seeded:
        return None
    # Every field counts. Defaults are left out, so a new field keeps old keys good.
    kind = type(request.task)
    asked = stated_fields(request.input, request.sampling, request.task)
    asked |= _TASK_FIELDS.get(kind, {"task": kind.__name__})
    if request.sampling.is_random and request.seed:
        asked["seed"] = request.seed
    if "fit_context" in asked and request.max_tokens == native.CHAT_MAX_TOKENS:
        # An answer that reached a default limit is never reused, so the limit's size is no part of the others.
        asked["max_tokens"] = _DEFAULT_LIMIT
    ending = _PRUNED if asked.pop("prunes", False) else b""
    in_order = sorted(asked, key=lambda name: (_PLACES.get(name, len(_PLACES)), name))
    return digest([_version(asked), weights, {name: asked[name] for name in in_order}]) + ending


def _version(asked: dict[str, Any]) -> int:
    """Number the way in which this kind of request is answered. Raise it whenever such answers are corrected."""
    samples_by_checkpoint = (
        "checkpoint_defaults" in asked and max(asked.get("n", 1), asked.get("best_of", 1)) > 1
    )
    return 3 if asked.keys() & {"labels", "images", "tools"} or samples_by_checkpoint else 2


def look_up(database: Database, keys: Iterable[bytes]) -> dict[bytes, StoredAnswer]:
    """Find the stored answer of each key that has one."""
    full_key = {key: key.removesuffix(_PRUNED) for key in keys}
    wanted = list({*full_key, *full_key.values()})
    found: dict[bytes, StoredAnswer] = {}
    for start in range(0, len(wanted), LOOKUP_KEYS):
        query = select(answers).where(answers.c.key.in_(wanted[start : start + LOOKUP_KEYS]))
        found.update((row.key, StoredAnswer(row.result, row.job_id)) for row in database.rows(query))
    return {key: answer for key, full in full_key.items() if (answer := found.get(key) or found.get(full))}
