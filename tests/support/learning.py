"""Tables whose labels can be learnt, and a worker's queue side that answers them in this process."""

import csv
import random

from batchline.engine.requests.tasks import Embed, ScoreLabels
from tests.support.answering import Answerer, plan
from tests.support.faults.made_up import made_up_scores, made_up_vector
from tests.support.site import make_fake_model

TOPICS = {
    "card": "card pin chip swallowed atm plastic",
    "loan": "loan borrow interest repay mortgage debt",
    "login": "login password locked username reset app",
}
FILLER = "please help my today again the is why not now"


def messages(count, seed=0, telling=3):
    """Rows with `telling` words of their topic. Each has a number of its own, so no two are alike."""
    draw = random.Random(seed)
    rows = []
    for number in range(count):
        topic = list(TOPICS)[number % len(TOPICS)]
        words = draw.choices(TOPICS[topic].split(), k=telling) + draw.choices(FILLER.split(), k=2)
        rows.append({"text": f"{' '.join(words)} n{seed}x{number}", "topic": topic})
    return rows


def write_csv(path, rows, **style):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), **style)
        writer.writeheader()
        writer.writerows(rows)
    return str(path)


def fake_embedder(folder):
    (make_fake_model(folder, "embedder") / "modules.json").write_text("[]")
    return str(folder)


class Models:
    """Answers every phase of a site's jobs. `teacher` gives the generating model's label for a request."""

    def __init__(self, site, teacher=None, chats=True):
        self.site = site
        self.teacher = teacher
        self.answerer = Answerer(site.backend, chats=chats)
        self.embedded, self.scored = [], []
        self.fails = lambda request: False

    def step(self):
        """Gives the planners a turn and answers one shard. False if there was none."""
        plan(self.site.backend)
        if (requests := self.answerer.claim()) is None:
            return False
        self.answerer.shards.record([{"id": request.id, **self._outcome(request)} for request in requests])
        self.answerer.shards.save(now=self.answerer.shards.held)
        return True

    def run(self, table, **options):
        job = self.site.client.submit(table, **{"template": "{{ text }}"} | options)
        self.drain()
        return job

    def drain(self):
        while self.step():
            pass

    def _outcome(self, request):
        if self.fails(request):
            return {"error": {"code": "server_error", "message": "made to fail", "param": None}}
        if isinstance(request.task, Embed):
            self.embedded.append(request.input.prompts[0])
            return {"embeddings": [made_up_vector(request.input.prompts[0])], "prompt_tokens": 1}
        choice = {"text": "free text", "finish_reason": "stop", "token_ids": []}
        if isinstance(request.task, ScoreLabels):
            self.scored.append(request.input)
            scores = made_up_scores(
                "", request.input.messages or request.input.prompts[0], request.task.labels
            )
            if self.teacher:
                scores = {label: -30.0 * (label != self.teacher(request)) for label in scores}
            choice |= {"text": max(scores, key=scores.get), "label_logprobs": scores}
        return {"choices": [choice], "prompt_tokens": 1}


def table_of(site, job):
    (path := site.folder / "results.csv").unlink(missing_ok=True)
    site.client.write_results(job, path)
    with path.open(newline="") as file:
        return list(csv.DictReader(file))
