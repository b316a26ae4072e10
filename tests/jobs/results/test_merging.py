import gzip

import pytest
from datasets import ClassLabel, Dataset

from batchline.jobs.inputs import Inputs, open_source
from batchline.jobs.protocol.options import JobOptions
from batchline.jobs.results.kept_input import JobInput

pytestmark = pytest.mark.quick


def test_class_names_are_read_from_a_file_and_from_its_job(embedded):
    feature = ClassLabel(names=["negative", "positive"])
    data = Dataset.from_dict({"text": ["a", "b"], "Gold Label": [1, 0]}).cast_column("Gold Label", feature)
    data.to_parquet(embedded.folder / "in.parquet")
    (embedded.folder / "in.gz").write_bytes(gzip.compress((embedded.folder / "in.parquet").read_bytes()))
    data.to_csv(embedded.folder / "in.csv")
    data.save_to_disk(embedded.folder / "saved", num_shards=2)
    for name, expected in [
        *dict.fromkeys(["in.parquet", "in.gz", "saved"], feature.names).items(),
        ("in.csv", None),
    ]:
        job = embedded.client.submit(embedded.folder / name, template="{{ text }}", model="m")
        source = JobInput(JobOptions(), embedded.backend.store, job)
        assert [source.class_names(one) for one in ("gold_label", "text", "gone")] == [expected, None, None]
        with open_source(None, Inputs([str(embedded.folder / name)])) as opened:
            assert opened.class_names("Gold Label") == expected
