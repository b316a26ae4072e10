"""Jobs that learn, on real processes: through kills on fake ranks, and on real models against their own libraries."""

import json
import signal

import pytest

from tests.support.faults.made_up import made_up_vector
from tests.support.learning import TOPICS, fake_embedder, messages, table_of, write_csv
from tests.support.ranks import SMOL
from tests.support.scripted_server import ScriptedServer, completion, listing
from tests.support.servers import until
from tests.support.site import FAKE

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ASKED = {
    "lost_card": [
        "I cannot find my card",
        "My wallet was stolen",
        "I left my card in a taxi",
        "Somebody took my card",
    ],
    "loan": [
        "Can I borrow 500 euros?",
        "What does a mortgage cost?",
        "I need credit for a car",
        "Lend me some money",
    ],
    "login": [
        "I forgot my password",
        "The app will not let me in",
        "My username is refused",
        "I cannot sign in",
    ],
}
OPENINGS = ("", "Hello. ", "Please help: ")
KNOWN = [
    {"text": one + text, "topic": topic}
    for topic, own in ASKED.items()
    for text in own[:3]
    for one in OPENINGS
]
UNSEEN = [{"text": one + own[3], "topic": topic} for topic, own in ASKED.items() for one in OPENINGS[:2]]


@pytest.mark.long
def test_a_learning_cascade_comes_out_the_same_through_kills(site, fake_model, tmp_path):
    rows = [row | {"text": f"about {row['topic']} {row['text']}"} for row in messages(900, telling=0)]
    options = {"model": str(fake_model("large")), "cascade": fake_embedder(tmp_path / "embedder"), "seed": 1}
    options |= {"template": "{{ text }}", "labels": list(TOPICS)}
    job = site.client.submit(rows, **options)
    # Each worker is held in its step, which would otherwise pass between two looks.
    for step, faults in (
        ("embedding the rows", {"slow": 0.3}),
        ("teaching the cascade's head", {"hangs_after": {options["model"]: 0}}),
    ):
        worker = site.fake_worker(faults=faults)
        until(lambda step=step: (site.client.status(job)["preparing"] or {}).get("step") == step)
        worker.send_signal(signal.SIGKILL)
        assert site.client.status(job)["cascade"] is None
    site.fake_worker()
    unbroken = site.client.submit(rows, **options)
    assert len(site.finish(job)) == len(site.finish(unbroken)) == 900
    assert table_of(site, job) == table_of(site, unbroken)
    assert site.client.status(job)["cascade"]["saved"] > 0.6


@pytest.mark.parametrize("is_listed", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_run_embeds_by_itself_only_if_its_server_lacks_the_embedder(embedded, tmp_path, is_listed):
    def answer(body):
        if body.path.endswith("embeddings"):
            vector = made_up_vector("".join(body["input"]))
            return 200, {"data": [{"index": 0, "embedding": vector}], "usage": {"prompt_tokens": 1}}
        return 200, completion(json.dumps({"label": body["messages"][-2]["content"]}))

    embedder = fake_embedder(tmp_path / "embedder")
    server = ScriptedServer(script=answer, models=listing("hosted", "/large", *[embedder] * is_listed))
    flags = ["--examples", write_csv(tmp_path / "known.csv", messages(30, seed=1)), "--gold", "topic"]
    flags += ["--engine", server.url, "--model", "/large", "--embedder", embedder, "--template", "{{ text }}"]
    try:
        done = embedded.cli(
            "run", write_csv(tmp_path / "in.csv", messages(9)), *flags, "--name", "j", faults=FAKE
        )
    finally:
        server.stop()
    assert "Cross-validated accuracy" in done.stderr
    assert sum(row["label"] == row["topic"] for row in table_of(embedded, "j")) >= 8
    assert {body["model"] for _, body, _ in server.calls} == {"/large", *[embedder] * is_listed}


def test_the_short_command_labels_with_an_embedding_model_and_prints_its_accuracy(embedded):
    long = {"text": "I forgot my password. " * 100, "topic": "login"}
    flags = [
        "--examples",
        write_csv(embedded.folder / "known.csv", KNOWN),
        "--gold",
        "topic",
        "--name",
        "short",
    ]
    path = write_csv(embedded.folder / "in.csv", [*UNSEEN, long])
    done = embedded.cli("run", path, "--model", MINILM, "--template", "{{ text }}", *flags)
    assert "Cross-validated accuracy: 100.0%" in done.stderr and "on 27 examples of 3 labels" in done.stderr
    assert "1 too long for the model and labelled by their start" in done.stderr
    assert [row["label"] for row in table_of(embedded, "short")] == [row["topic"] for row in [*UNSEEN, long]]


@pytest.mark.long
def test_real_models_go_by_the_cosine_and_by_the_nearest_examples(embedded):
    from sentence_transformers import SentenceTransformer

    peer = SentenceTransformer(MINILM)
    cosines = peer.similarity(
        peer.encode([row["text"] for row in KNOWN]), peer.encode(["lost card", "loan", "login"])
    )
    with embedded.client.session(template="{{ text }}", progress=False) as session:
        rows = session.run(KNOWN, model=MINILM, labels=list(ASKED))
        best = (20 * cosines).softmax(1).max(1)
        assert [row["label"] for row in rows] == [list(ASKED)[place] for place in best.indices]
        assert [row["label_confidence"] for row in rows] == pytest.approx(best.values.tolist(), abs=1e-4)
        for examples in (KNOWN, KNOWN[::3]):
            rows = session.run(UNSEEN, model=SMOL, examples=examples, gold="topic")
            assert sum(row["label"] == row["topic"] for row in rows) >= 4
    shared, nearest, _ = embedded.client.list()
    assert [model["name"] for model in nearest["models"]] == [MINILM, SMOL]
    assert len(shared["models"]) == 1 and shared["tokens"]["cached"] > 0.4 * shared["tokens"]["prompt"]
    report = embedded.client.check(UNSEEN, model=SMOL, template="{{ text }}", examples=KNOWN, gold="topic")
    assert report["first_prompt"]["text"].count("<|im_start|>assistant") == 5
    assert (
        embedded.client.check(UNSEEN, model=MINILM, template="{{ text }}", gold="topic")["rows"]["runnable"]
        == 6
    )
