"""Rows with images get transformers' numbers, and a bad image fails only its row."""

from functools import cache

import pytest
from PIL import Image, ImageDraw

from batchline.jobs.protocol.options import JobOptions
from batchline.jobs.protocol.rows import parse_row
from batchline.models.vision.decoding import decode_image
from tests.support.images import assert_as_transformers, data_url, image_part, make_seeing, noise, saved
from tests.support.published import make_wrapped
from tests.support.ranks import PAGED_PATH, checkpoint
from tests.support.reference import long_unless

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
LEAD = "The quick brown fox jumps over the lazy dog. " * 3


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return cache(lambda kind="idefics3": make_seeing(tmp_path_factory.mktemp(kind), kind))


def request_for(pieces, **settings):
    """Each piece is a text, or the bytes of an image."""
    parts = [{"type": "text", "text": one} if isinstance(one, str) else image_part(one) for one in pieces]
    row = {"model": "m", "messages": [{"role": "user", "content": parts}], "max_tokens": 5, "logprobs": 0}
    return parse_row(row | {"ignore_eos": True} | settings, JobOptions()).request


@pytest.mark.parametrize(
    ("kind", "group"),
    [
        ("idefics3", {"size": 2}),
        long_unless(False, "idefics3", {"size": 1, "tensor": 2}),
        long_unless(False, "llava", {"size": 3}),
    ],
    ids=str,
)
def test_images_match_transformers_and_only_the_same_image_is_shared(ranks, seeing, kind, group):
    one, other, tall = (saved(image) for image in (noise(1), noise(2), noise(3, 10, 30)))
    rows = [[one, LEAD, tall], [one, f"{LEAD}Why?"], [other, f"{LEAD}Why?"], ["A text.", tall], [LEAD]]
    pipeline = ranks(**group)
    results = pipeline.run(seeing(kind), list(map(request_for, rows)), max_batch_tokens=23)
    assert pipeline.path == PAGED_PATH
    assert_as_transformers(seeing(kind), rows, results)
    cached = [result["cached_tokens"] for result in results]
    assert max(cached[:2]) >= 32 > cached[2]


def test_a_bad_image_fails_its_row_alone(ranks, seeing):
    good = saved(noise(1))
    huge = saved(Image.new("1", (9000, 9000)))
    bad = {
        b"plain text": "is none of PNG",
        good[:200]: "is damaged",
        huge: "over the limit of 64,000,000 pixels",
    }
    rows = [[good, "<image> is only text"], *([good, content] for content in bad)]
    first, *failed, scored = ranks(2).run(
        seeing(), [*map(request_for, rows), request_for([good], prompt_logprobs=0)], max_batch_tokens=23
    )
    assert len(first["choices"][0]["token_ids"]) == 5
    assert len(scored["choices"][0]["prompt_logprobs"]) == scored["prompt_tokens"]
    for cause, result in zip(bad.values(), failed, strict=True):
        assert result["error"]["message"].startswith("image 2 ") and cause in result["error"]["message"]


def test_a_model_that_cannot_take_images_says_so(ranks, tiny, tmp_path):
    without_processor = make_wrapped(tmp_path / "llava", "llava")
    for folder, cause in (
        (tiny(), "it is a model of text alone"),
        (without_processor, "takes no images, since"),
    ):
        refused, answered = ranks(2).run(folder, [request_for([saved(noise(1))]), request_for(["Hello"])])
        assert cause in refused["error"]["message"]
        assert answered["choices"]


def test_an_image_is_read_as_a_viewer_shows_it():
    turned = Image.Exif()
    turned[0x0112] = 6
    assert decode_image(data_url(saved(noise(1, 40, 24), "JPEG", exif=turned))).size == (24, 40)
    assert decode_image(data_url(saved(Image.new("RGBA", (2, 2))))).getpixel((0, 0)) == (255, 255, 255)
    assert decode_image(data_url(saved(Image.new("I;16", (2, 2), 100 * 257)))).getpixel((0, 0)) == (100,) * 3


@pytest.mark.long
def test_a_real_checkpoint_sees(ranks):
    image = Image.new("RGB", (400, 90), "white")
    ImageDraw.Draw(image).ellipse((160, 5, 240, 85), "red")
    rows = [[saved(image), "What colour is the circle? Answer in one word."]]
    results = ranks(2).run(SMOL_VLM, list(map(request_for, rows)))
    assert "red" in results[0]["choices"][0]["text"].lower()
    assert_as_transformers(checkpoint(SMOL_VLM).folder, rows, results)
