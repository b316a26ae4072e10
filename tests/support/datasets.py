"""Inputs of several files, and what becomes of them with no worker."""

from batchline.jobs.inputs import Inputs, open_source
from batchline.jobs.protocol.options import JobOptions
from batchline.storage.locations import open_output


def write(folder, files):
    for name, content in files.items():
        with open_output(f"{folder}/{name}") as file:
            file.write(content.encode() if isinstance(content, str) else content)
    return f"{folder}/"


def records_in(*locations, **given):
    """Each record's place, and its columns or its problem."""
    options = JobOptions(**{"template": "{{ text }}"} | given)
    with open_source(None, Inputs(list(map(str, locations)), options.documents)) as source:
        return [
            (str(source.places.of(one.line)), str(one.problem) if one.problem else one.value["columns"])
            for one in source.records(options, source.new_warnings())
        ]


def results_of(site, inputs, name="results.parquet", **options):
    """The results of a job that is cancelled at once, so that each row has its own columns and an error."""
    job = site.client.submit(inputs, **{"model": "m", "template": "{{ text }}"} | options)
    site.client.cancel(job)
    (path := site.folder / name).unlink(missing_ok=True)
    site.client.write_results(job, path)
    return path
