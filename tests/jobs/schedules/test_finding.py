"""What a folder or a pattern stands for, on a disk and on S3."""

import os
import time
from datetime import datetime

import pytest

from batchline.jobs import Refused
from batchline.jobs.schedules.naming import find_inputs, name_outputs
from batchline.storage.locations import check_output, open_output

pytestmark = pytest.mark.quick


def put(root, names):
    for name in names.split():
        with open_output(f"{root}/{name}") as file:
            file.write(b"PAR1" if "000_0" in name else b"{}")


def found(root, pattern, output=None):
    inputs = find_inputs([f"{root}/{pattern}"], output and f"{root}/{output}")
    return {location.removeprefix(f"{root}/"): name for location, name in inputs.items()}


CASES = [  # the files, the pattern, the output, and each input with its {name}
    ("t/p.parquet t/year=1/p.parquet t/_SUCCESS t/README.md", "t/", None, {"t/": "t"}),
    ("t.parquet/_day=1/000000_0", "t.parquet/", None, {"t.parquet/": "t"}),
    ("v1.2/p.parquet v1.2/_out/v1.2.parquet", "v1.2/", "v1.2/_out/{name}.parquet", {"v1.2/": "v1.2"}),
    (
        "in/a.csv in/part-0 in/x/a.csv.gz in/x/up.PNG in/x/t/k=1/p.pq in/x/b.json",
        "in/",
        None,
        {
            "in/a.csv": "a",
            "in/part-0": "part-0",
            "in/x/a.csv.gz": "x/a",
            "in/x/b.json": "x/b",
            "in/x/t/": "x/t",
        },
    ),
    ("a.parquet b.parquet/p.parquet c/d.parquet", "*.parquet", None, {"a.parquet": "a", "b.parquet/": "b"}),
    ("x/a.csv y/a.csv z.csv", "*/", None, {"x/a.csv": "x/a", "y/a.csv": "y/a"}),
    ("a.csv x/y/b.csv _temporary/c.csv", "**/*.csv", None, {"a.csv": "a", "x/y/b.csv": "b"}),
    ("in/a.csv in/out/gone.csv in/out/x/b.csv", "in/", "in/out/{name}.csv", {"in/a.csv": "a"}),
    ("in/a.csv in/2031-06-01-2/a.csv", "in/*", "in/{date}/{name}.csv", {"in/a.csv": "a"}),
    ("in/a.csv in/x/b.csv", "in/", "{name}.csv", {"in/a.csv": "a", "in/x/b.csv": "x/b"}),
    ("x/a.csv", "*/a.csv", "{name}.csv", {"x/a.csv": "a"}),
    ("logs/2031-06-01.csv", "logs/", "{name}/{date}.csv", {"logs/2031-06-01.csv": "2031-06-01"}),
]


def test_a_folder_or_a_pattern_stands_for_every_file_and_table_but_its_own_outputs(site):
    for number, (files, pattern, output, expected) in enumerate(CASES):
        root = f"{site.backend.settings.store_url}-{number}" if site.servers else f"{site.folder}/{number}"
        put(root, files)
        assert found(root, pattern, output) == expected


def test_data_that_is_passed_over_is_named(tmp_path, caplog):
    put(tmp_path, "in/a.csv in/_old/b.csv in/_SUCCESS t/p.parquet t/rows.json")
    assert found(tmp_path, "*") == {"in/a.csv": "in/a", "t/": "t"}
    [hidden] = caplog.messages
    assert "in/_old/b.csv," in hidden


@pytest.mark.parametrize(
    ("pattern", "output"),
    [("in", "in/{name}-out.csv"), ("in/a*", "in/{name}-out.csv"), ("in/*/*", "in/x/{name}.csv")],
)
def test_a_file_that_may_be_an_input_or_an_output_is_refused(tmp_path, pattern, output):
    put(tmp_path, "in/a-out.csv in/x/b.csv")
    with pytest.raises(Refused, match="named like an output"):
        found(tmp_path, pattern, output)


def test_links_neither_repeat_a_file_nor_hide_an_output(tmp_path):
    put(tmp_path, "in/x/a.csv results/x/a.csv")
    (tmp_path / "in/x/up").symlink_to("..")
    (tmp_path / "in/out").symlink_to("../results")
    os.mkfifo(tmp_path / "in/pipe")
    assert found(tmp_path, "in", "results/{name}.csv") == {"in/x/a.csv": "x/a"}


def test_an_output_may_not_become_a_part_of_its_table(tmp_path):
    put(tmp_path, "t/p.parquet")
    check_output(f"{tmp_path}/t/_results.parquet", f"{tmp_path}/t")
    with pytest.raises(Refused, match="would become a part"):
        check_output(f"{tmp_path}/t/results.parquet", f"{tmp_path}/t")


def test_system_cron_gets_two_names_for_the_time_that_comes_twice(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        first = datetime.fromisoformat("2031-10-26T00:00Z").timestamp()
        moments = [datetime.fromtimestamp(first + later) for later in (0, 3600)]
    time.tzset()
    names = [name_outputs({"a.csv": "a"}, "/out/{date}-{time}.csv", moment) for moment in moments]
    assert names == [["/out/2031-10-26-0200.csv"], ["/out/2031-10-26-0200-2.csv"]]
