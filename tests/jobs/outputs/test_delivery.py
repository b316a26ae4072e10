"""A worker writes a job's results to its --output."""

import time

import pytest
from sqlalchemy import update

from batchline.jobs.outputs import delivery
from batchline.storage.tables import outputs
from tests.support.answering import Answerer, numbered
from tests.support.site import read_rows, texts


@pytest.mark.quick
def test_output_is_tried_again_and_written_again_after_a_retry(embedded):
    output = embedded.folder / "later/out.jsonl"
    job = embedded.submit(numbered(4), output=output)
    output.parent.write_text("a file in the folder's place")
    Answerer(embedded.backend).drain(fail=lambda request: request.input.prompts[0] == "row 0")
    delivery.deliver_due(embedded.backend, "w")
    assert "cannot write" in embedded.client.status(job)["output"]["error"]
    with pytest.raises(TimeoutError):
        embedded.client.wait(job, 0)
    assert embedded.client.delete_older_than(0) == []
    output.parent.unlink()
    time.sleep(1.1)
    delivery.deliver_due(embedded.backend, "w")
    assert sum("error" in row for row in read_rows(output.read_text())) == 1
    embedded.client.retry(job)
    Answerer(embedded.backend).drain()
    delivery.deliver_due(embedded.backend, "w")
    assert len(texts(read_rows(output.read_text()))) == 4


def test_output_that_cannot_be_written_fails_the_wait(service):
    job = service.submit(numbered(1), output="s3://no bucket can have this name/out.jsonl")
    Answerer(service.backend).drain()
    with service.backend.database.write() as connection:
        connection.execute(update(outputs).values(tries=delivery.MAX_TRIES - 1))
    delivery.deliver_due(service.backend, "w")
    assert "(failed: cannot use s3://" in service.cli("wait", job, code=1).stderr
