"""Chunks are held against the tokenizers that transformers loads: byte-level BPE, SentencePiece and WordPiece."""

import random
import re
from functools import cache
from itertools import accumulate, pairwise

import pytest
import transformers

from batchline.jobs.phases.texts.cutting import cut
from batchline.models.checkpoints.files import find_description
from batchline.workers.texts.exporting import TokenizerFiles, export_here
from batchline.workers.texts.rulers import TokenizerRuler
from tests.support.ranks import SMOL

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MODELS = [SMOL, "google/flan-t5-small", MINILM]
WORDS = "the farmer carried a basket to market near river and then teacher opened window internationalisation".split()  # noqa: SIM905
ODD = [" ", " " * 40, "\n", "\r\n", "\r\n\r\n", "\n\n", "\t", ". ", "? ", "\0", "\u200b", "\xa0", "e\u0301"]
ODD += [
    "今天天气很好。",
    "「はい。」",
    "यह वाक्य है। ",
    "🙂",
    "👍🏽",
    "ﬁ",
    "x" * 130,
    "3.14",
    "<|im_end|>",
    "[SEP]",
]


@cache
def ruler_of(model):
    return TokenizerRuler(export_here(TokenizerFiles(find_description(model, None), None, False, False)))


@cache
def reference(model):
    return transformers.AutoTokenizer.from_pretrained(
        find_description(model, None), split_special_tokens=True
    )


def count(model, text):
    return len(reference(model).encode(text, add_special_tokens=False, verbose=False))


def messy(rng):
    odd = rng.choice([0.05, 0.5, 1])
    return "".join(
        rng.choice(ODD) if rng.random() < odd else f"{rng.choice(WORDS)} " for _ in range(rng.randrange(120))
    )


def sentences(rng, number, first=0):
    return [f"Row {first + n} {' '.join(rng.choices(WORDS, k=rng.randint(2, 6)))}." for n in range(number)]


class Watching:
    """A ruler that notes how many characters each call gives it."""

    def __init__(self, ruler):
        self.ruler, self.calls = ruler, []

    def token_ends(self, texts):
        self.calls.append(sum(map(len, texts)))
        return self.ruler.token_ends(texts)

    def count(self, texts):
        return list(map(len, self.token_ends(texts)))


class Placed(str):
    """A text whose slices know where they start, since in a text that repeats itself no search could tell."""

    def __getitem__(self, where):
        piece = Placed(super().__getitem__(where))
        piece.start = getattr(where, "start", where)
        return piece


@pytest.mark.parametrize("model", MODELS)
def test_chunks_fit_and_join_to_the_text(model):
    rng = random.Random(1)
    for tokens in (8, 9, 20, 64):
        texts = [messy(rng) for _ in range(25)]
        for text, chunks in zip(texts, cut(texts, ruler_of(model), tokens, 0), strict=True):
            assert "".join(chunks) == text
            assert max(count(model, chunk) for chunk in chunks) <= tokens
            assert (len(chunks) == 1) == (count(model, text) <= tokens)
            for before, after in pairwise(chunks):
                assert before and after and before[-1] + after[0] not in ("\r\n", "e\u0301", "👍🏽")


@pytest.mark.parametrize("model", MODELS)
def test_overlapping_chunks_fit_advance_and_leave_no_gap(model):
    rng = random.Random(2)
    for tokens, overlap in [(8, 1), (8, 4), (8, 7), (30, 10), (30, 29)]:
        for text in [Placed(messy(rng)) for _ in range(6)]:
            [chunks] = cut([text], ruler_of(model), tokens, overlap)
            spans = [(getattr(chunk, "start", 0), chunk) for chunk in chunks]
            assert spans[0][0] == 0 and spans[-1][0] + len(chunks[-1]) == len(text)
            assert max(count(model, chunk) for chunk in chunks) <= tokens
            for (start, chunk), (next_start, next_chunk) in pairwise(spans):
                end = start + len(chunk)
                assert start < next_start <= end < next_start + len(next_chunk)
                assert count(model, text[next_start:end]) <= overlap


@pytest.mark.parametrize("model", MODELS)
def test_overlap_is_near_what_was_asked_and_starts_at_a_word(model):
    text = Placed(" ".join(sentences(random.Random(3), 80)))
    [chunks] = cut([text], ruler_of(model), 80, 20)
    assert len(chunks) > 5
    for chunk, following in pairwise(chunks):
        assert text[following.start - 1] == " "
        assert 12 <= count(model, text[following.start : chunk.start + len(chunk)]) <= 20


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("inner", "outer"), [(" ", "\n\n"), ("\r\n", "\r\n\r\n"), (" ", "\n"), (" ", " ")], ids=repr
)
def test_cuts_fall_at_the_largest_break_and_chunks_are_not_small(model, inner, outer):
    rng = random.Random(4)
    size = 1 if inner == outer else 2
    pieces = [inner.join(sentences(rng, size, first)) + outer for first in range(40)]
    [chunks] = cut(["".join(pieces)], ruler_of(model), 90, 0)
    assert set(accumulate(map(len, chunks))) <= set(accumulate(map(len, pieces)))
    assert min(count(model, chunk) for chunk in chunks[:-1]) >= 55


@pytest.mark.parametrize("piece", ["今天天气很好。", "「はい。」", "यह है। ", "هل أنت هنا؟ ", "basket "])
def test_other_scripts_sentences_and_bare_words_stay_whole(piece):
    [chunks] = cut([piece * 60], ruler_of(SMOL), 47, 0)
    assert len(chunks) > 1 and all(re.fullmatch(f"({piece})+", chunk) for chunk in chunks)


def test_trailing_white_space_is_not_left_alone():
    text = "the farmer carried a basket to the market.\n"
    tokens = count(SMOL, text) - 1
    assert cut([text, ""], ruler_of(SMOL), tokens, 0) == [
        ["the farmer carried a basket to the ", "market.\n"],
        [""],
    ]


@pytest.mark.parametrize("model", [SMOL, MINILM])
@pytest.mark.parametrize("unit", ["A farmer came. ", "abcdefghij", " " * 10], ids=repr)
def test_work_is_linear_and_done_in_small_pieces(model, unit):
    text = unit * 12_000
    ruler = Watching(ruler_of(model))
    [chunks] = cut([text], ruler, 200, 0)
    assert "".join(chunks) == text
    assert sum(ruler.calls) < 4 * len(text) and max(ruler.calls) < len(text) / 3


def test_short_texts_are_tokenised_in_one_batch():
    texts = sentences(random.Random(5), 500)
    ruler = Watching(ruler_of(SMOL))
    assert cut(texts, ruler, 50, 10) == [[text] for text in texts]
    assert len(ruler.calls) == 1
