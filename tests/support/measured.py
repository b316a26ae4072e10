"""Run small jobs whose answers a test decides, for `evaluate`, `compare` and `review`."""

import csv
import math
import random

from tests.support.answering import Answerer

OPTIONS = {"model": "m", "template": "{{ text }}"}
LABELS = ["card", "loan", "login"]
ERROR = {"code": "server_error", "message": "made to fail", "param": None}


def answer_all(site, outcome):
    """Answer every queued request with `outcome(request)`."""
    answerer = Answerer(site.backend)
    while (requests := answerer.claim()) is not None:
        answerer.shards.record([{"id": request.id, **outcome(request)} for request in requests])
        answerer.shards.save(now=answerer.shards.held)


def saying(*texts, **more):
    return {"choices": [{"text": text, "finish_reason": "stop", "token_ids": [], **more} for text in texts]}


def as_told(request):
    """Give the label that is a prompt's first word, with the confidence that is its second. `fail` fails."""
    label, confidence, *_ = request.input.prompts[0].split()
    if label == "fail":
        return {"error": ERROR}
    rest = (1 - float(confidence)) / (len(request.task.labels) - 1)
    scores = {one: math.log(float(confidence) if one == label else rest) for one in request.task.labels}
    return saying(label, label_logprobs=scores)


def tickets(count, seed=0):
    """Make rows of which the model takes half of the loans for cards."""
    draw = random.Random(seed)
    truths = draw.choices(LABELS, [3, 4, 3], k=count)
    said = ["card" if truth == "loan" and draw.random() < 0.5 else truth for truth in truths]
    return [
        {"text": f"{label} {draw.uniform(0.4, 0.99):.6f} #{number}", "truth": truth}
        for number, (label, truth) in enumerate(zip(said, truths, strict=True))
    ]


def labelled_job(site, rows, **options):
    job = site.submit(rows, **OPTIONS | {"labels": LABELS} | options)
    answer_all(site, as_told)
    return job


def read_csv(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def write_csv(path, rows, above="", encoding="utf-8", **style):
    with open(path, "w", newline="", encoding=encoding) as file:
        file.write(above)
        writer = csv.DictWriter(file, list(rows[0]), **style)
        writer.writeheader()
        writer.writerows(rows)
    return path
