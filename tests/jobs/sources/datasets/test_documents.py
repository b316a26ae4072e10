"""With --documents each file is a row, and a bad file fails only its own."""

import gzip
import os

import pandas
import pytest

from batchline.jobs import Refused
from batchline.jobs.sources.datasets import documents
from tests.support.datasets import records_in, results_of, write

pytestmark = pytest.mark.quick

TEXT = "Grüße,\n世界\n"


def test_text_is_read_however_it_was_saved(tmp_path):
    files = {
        f"{one}.txt": TEXT.encode(one) for one in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32")
    }
    files |= {"windows.txt": TEXT.replace("\n", "\r\n"), "packed.md.gz": gzip.compress(TEXT.encode())}
    files |= {"README.md": TEXT, "_posts/_index": TEXT, "rows.csv": TEXT}
    folder = write(tmp_path, files | {".git/config": "x", ".DS_Store": b"\0"})
    expected = {folder + name: {"path": folder + name, "text": TEXT} for name in files}
    assert dict(records_in(folder, documents=True)) == expected
    assert dict(records_in(f"{folder}**/*", documents=True)) == expected


def test_a_bad_file_fails_its_own_row(embedded, monkeypatch, caplog):
    monkeypatch.chdir(embedded.folder)
    monkeypatch.setattr(documents, "MAX_LINE", 1 << 20)
    bad = {
        "bomb.gz": (gzip.compress(b"a" * (2 << 20)), "over the limit"),
        "cut.gz": (gzip.compress(b"a")[:-3], "damaged gzip"),
        "latin.txt": ("Grüße".encode("cp1252"), "--encoding cp1252"),
        "paper.pdf": (b"%PDF-1.4 all ASCII", "not text"),
        "photo.png": (b"\x89PNG\r\n\x1a\n\0\0", "not text"),
        "zeros": (bytes(64), "not text"),
    }
    write("docs", {name: content for name, (content, _) in bad.items()} | {"empty": "", "good.txt": "a"})
    write("docs", {os.fsdecode(b"odd\xff.txt"): "b"})
    os.symlink("gone", "docs/link")
    table = pandas.read_parquet(results_of(embedded, "docs", documents=True)).set_index("path")
    for name, (_, said) in (bad | {"link": (None, "cannot be read")}).items():
        assert table.error[f"docs/{name}"].startswith(f"docs/{name}: the file")
        assert said in table.error[f"docs/{name}"]
    assert table.text.dropna().to_dict() == {"docs/empty": "", "docs/good.txt": "a", "docs/odd\\xff.txt": "b"}
    assert any(one.startswith("docs/empty: text is empty") for one in caplog.messages)
    assert records_in("docs/latin.txt", documents=True, encoding="cp1252")[0][1]["text"] == "Grüße"


def test_a_template_of_other_columns_or_an_output_among_the_documents_is_refused(embedded):
    folder = write(embedded.folder / "docs", {"a.txt": "a"})
    with pytest.raises(Refused, match="needs the column 'body', and the columns are 'path', 'text'"):
        records_in(folder, documents=True, template="{{ body }}")
    with pytest.raises(Refused, match="would be read as input"):
        embedded.client.submit(folder, documents=True, template="{{ text }}", output=f"{folder}_out.csv")
