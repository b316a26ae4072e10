"""Images that a table names are read by the submitter, and by nobody else."""

import json
import os

import pytest

from batchline.engine.requests import IMAGE_MARK, Refusal
from batchline.jobs.inputs import Inputs, open_source
from batchline.jobs.phases.validation import validate_rows
from batchline.jobs.protocol.options import JobOptions
from batchline.jobs.protocol.rows import parse_row
from batchline.jobs.results.reuse import answer_key
from batchline.jobs.sources.image_files import MAX_BYTES
from batchline.jobs.sources.records import Warnings
from batchline.workers.remote.requests import generating_call
from batchline.workers.remote.servers.openai import Server
from tests.support.answering import Answerer
from tests.support.images import data_url, image_part

pytestmark = pytest.mark.quick


def rows_of(folder, cells, template="{{ photo | image }}What is {{ thing }}?", opens_images=True):
    """The first row is always good, since a file with no good row is refused whole."""
    table = folder / "table.jsonl"
    table.write_text(
        "".join(json.dumps({"photo": one, "thing": "<s>"}) + "\n" for one in [data_url(b"x"), *cells])
    )
    options = JobOptions(model="m", template=template)
    with open_source(None, Inputs([str(table)], opens_images=opens_images)) as source:
        checked = validate_rows(source, options, Warnings(""))
        return [row for _, row in checked][1:]


def test_a_file_beside_the_table_goes_into_the_row_and_its_reuse_key(tmp_path):
    (tmp_path / "a.PNG").write_bytes(b"first")
    [row] = rows_of(tmp_path, [" a.PNG"])
    assert row.request.input.images == [data_url(b"first")]
    assert row.request.input.messages == [{"role": "user", "content": f"{IMAGE_MARK}What is <s>?"}]
    assert row.request.input.text_spans == [[(9, 10)]]
    sent = generating_call(Server(), "m", row.request, row.request.task, 0, 0).body["messages"][0]["content"]
    assert sent == [image_part(b"first"), {"type": "text", "text": "What is <s>?"}]
    (tmp_path / "a.PNG").write_bytes(b"other")
    assert answer_key("w", rows_of(tmp_path, ["a.PNG"])[0].request, False) != answer_key(
        "w", row.request, False
    )


def test_an_image_is_stored_once_and_comes_back_in_its_result(embedded):
    image = data_url(b"x" * 3000)
    job = embedded.submit(
        [{"model": "m", "messages": [{"role": "user", "content": [image_part(b"x" * 3000)]}]}]
    )
    Answerer(embedded.backend).drain(text=lambda request: "a cat")
    store = embedded.backend.store
    assert sum(store.get(key).count(image.encode()) for key in store.keys(f"jobs/{job}/")) == 1
    assert image in json.dumps(list(embedded.client.results(job)))


def test_images_stand_in_the_order_that_they_are_printed_in(tmp_path):
    template = "{% set last = photo | image %}{{ '" + data_url(b"own") + "' | image }} or {{ last }}"
    [row] = rows_of(tmp_path, [data_url(b"cell")], template)
    assert row.request.input.images == [data_url(b"own"), data_url(b"cell")]


def test_a_cell_that_gives_no_image_fails_its_row(tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    (tmp_path / "notes.txt").write_text("private")
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    causes = {
        "gone.png": "there is no image 'gone.png'",
        "pipe.png": "there is no image",
        "nul\0.png": "there is no image",
        "x" * 300 + ".png": "image 'xxx",
        "notes.txt": "should end in one of .png",
        "huge.png": "over the limit of 48 MiB",
        "http://127.0.0.1:1/a.png": "is not fetched",
        "": "should hold the path",
        None: "should hold the path",
    }
    for cause, row in zip(causes.values(), rows_of(tmp_path, causes), strict=True):
        assert isinstance(row, Refusal) and cause in str(row)


def test_a_worker_opens_no_file_that_a_row_names(tmp_path):
    (tmp_path / "a.png").write_bytes(b"private")
    [row] = rows_of(tmp_path, [str(tmp_path / "a.png")], opens_images=False)
    assert "opens no file" in str(row)
    for url in (f"file://{tmp_path}/a.png", str(tmp_path / "a.png"), "http://127.0.0.1:1/a.png"):
        message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
        with pytest.raises(Refusal, match="Workers open no path"):
            parse_row({"model": "m", "messages": [message]}, JobOptions())
