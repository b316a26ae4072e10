import io
import logging


def test_an_empty_object_leaves_the_store_usable(site, caplog):
    store = site.backend.store
    store.put("empty/bytes", b"")
    store.put("full/bytes", b"one")
    store.put_file("empty/file", io.BytesIO())
    store.put_file("full/file", io.BytesIO(b"two"))
    assert [store.get(key) for key in store.keys("empty/") + store.keys("full/")] == [
        b"",
        b"",
        b"one",
        b"two",
    ]
    assert [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING] == []
