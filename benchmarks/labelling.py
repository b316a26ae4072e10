"""What labels, tasks and repeated rows cost on SmolLM2-135M. With --table, how right each way of labelling is."""

import argparse
import csv
import json
import random
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from tests.support.ranks import SMOL
from tests.support.site import Site

from .measuring import Run, compute_seconds, machine, ratios, run_job
from .workloads import make_rows, prose

SYSTEM = "You sort a bank's support messages."
LARGE = SMOL.replace("135M", "360M")
QUESTIONS = {
    "topic": ("What is it about?", ["travel", "work", "other"]),
    "urgent": ("Is it urgent?", ["yes", "no"]),
    "mood": ("What is its mood?", ["calm", "angry"]),
    "animal": ("Does it name an animal?", ["yes", "no"]),
    "time": ("When is it set?", ["past", "present", "future"]),
}


def template_for(labels: list[str]) -> str:
    return f"The intents are: {', '.join(labels)}.\nName the intent of this message.\nMessage: {{{{ text }}}}"


def labels_against_echo(site: Site, table: list[dict[str, str]], runs: int) -> None:
    """The echo rows get the very prompts that the labelling job makes, each with one label after it."""
    labels = sorted({row["category"] for row in table})
    rows = table[:32]
    flags = [
        "--model",
        SMOL,
        "--system",
        SYSTEM,
        "--template",
        template_for(labels),
        "--labels",
        ",".join(labels),
    ]
    chat = "<|im_start|>system\n{}<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>"
    asked = [template_for(labels).replace("{{ text }}", row["text"]) for row in rows]
    echoes = [
        {"prompt": chat.format(SYSTEM, text, label), "max_tokens": 0, "echo": True, "logprobs": 0}
        for text in asked
        for label in labels
    ]
    contenders = {
        f"--labels with {len(labels)}": partial(run_job, site, rows, *flags),
        "an echo row for each": partial(run_job, site, echoes, "--model", SMOL),
    }
    ratios(contenders, runs)


def labels_against_choice(site: Site, table: list[dict[str, str]], runs: int) -> None:
    """Each prompt is bare, and has the four examples that share the most words with its message."""
    labels = sorted({row["category"] for row in table})
    shuffled = random.Random(0).sample(table, len(table))
    asked, examples = shuffled[:32], shuffled[32:]

    def prompt_for(text: str) -> str:
        words = set(text.lower().split())

        def likeness(example: dict[str, str]) -> float:
            own = set(example["text"].lower().split())
            return len(words & own) / len(words | own)

        nearest = sorted(examples, key=likeness)[-4:]
        shown = "".join(f"Message: {one['text']}\nIntent: {one['category']}\n\n" for one in nearest)
        return f"{shown}Message: {text}\nIntent:"

    prompts = [prompt_for(row["text"]) for row in asked]
    methods: dict[str, dict[str, Any]] = {
        "guided_choice": {"guided_choice": [f" {one}" for one in labels], "temperature": 0, "max_tokens": 64},
        f"{len(labels)} labels": {"candidate_labels": labels},
    }
    jobs = {name: [{"prompt": prompt} | method for prompt in prompts] for name, method in methods.items()}
    ratios({name: partial(run_job, site, rows, "--model", SMOL) for name, rows in jobs.items()}, runs)


def questions(site: Site, runs: int) -> None:
    rng = random.Random(0)
    rows = [{"text": f"{number}. {prose(rng, 500)}"} for number in range(16)]

    def asking(count: int) -> Run:
        lines = [f'model = "{SMOL}"', 'template = "{{ text }}"']
        for name, (ask, labels) in list(QUESTIONS.items())[:count]:
            lines += [f"[questions.{name}]", f'ask = "{ask}"', f"labels = {json.dumps(labels)}"]
        (site.folder / "task.toml").write_text("\n".join(lines))
        return run_job(site, rows, "--task", "task.toml")

    ratios({"one question": partial(asking, 1), "five questions": partial(asking, 5)}, runs)


def repeats(site: Site, runs: int) -> None:
    distinct = [row | {"max_tokens": 1} for row in make_rows("mixed", 320)]
    repeating = random.Random(0).sample(distinct[:32] * 10, len(distinct))
    contenders = {"distinct rows": distinct, "90% repeats": repeating}
    ratios({name: partial(run_job, site, rows, "--model", SMOL) for name, rows in contenders.items()}, runs)


def accuracy(site: Site, table: list[dict[str, str]], intents: int) -> None:
    """Half of the rows are given their gold label to calibrate by. Every method is judged on the other half."""
    labels = random.Random(0).sample(sorted({row["category"] for row in table}), intents)
    own = [row for row in table if row["category"] in labels]
    rows = [row | {("known", "held")[number % 2]: row["category"]} for number, row in enumerate(own)]
    common = {
        "model": SMOL,
        "system": SYSTEM,
        "template": template_for(labels),
        "reuse": True,
        "progress": False,
    }
    methods: dict[str, dict[str, Any]] = {
        "guided_choice": {"set": {"guided_choice": labels}},
        "--labels": {"labels": labels},
        "--calibrate blank": {"labels": labels, "calibrate": "blank"},
        "--calibrate COLUMN": {"labels": labels, "calibrate": "known"},
        "360M, --calibrate blank": {"labels": labels, "calibrate": "blank", "model": LARGE},
        "cascade": {"labels": labels, "calibrate": "blank", "model": LARGE, "cascade": SMOL, "seed": 0},
    }
    for name, options in methods.items():
        site.client.run(rows, name=name, **common | options)
        found = site.client.evaluate(name, "held")
        low, high = found["interval"]
        seconds = compute_seconds(site.client.status(name))
        print(
            f"{name}: {found['accuracy']:.1%} of {found['rows']} ({low:.1%} to {high:.1%}), {seconds:.0f} s",
            flush=True,
        )
    agreement = site.client.compare("cascade", "360M, --calibrate blank")["agreement"]
    print(f"cascade: {site.client.status('cascade')['cascade']}, true agreement {agreement:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", type=Path, help="a CSV of Banking77's, with the columns text and category")
    parser.add_argument("--intents", type=int, default=10, help="of the table's, for accuracy")
    parser.add_argument("--only", nargs="+", default=["labels", "choice", "questions", "repeats", "accuracy"])
    parser.add_argument("--runs", type=int, default=3)
    given = parser.parse_args()
    table = (
        list(csv.DictReader(given.table.read_text("utf-8").splitlines(keepends=True))) if given.table else []
    )
    print(machine())
    with tempfile.TemporaryDirectory() as folder, Site(folder, lease_seconds=30) as site:
        if table and "labels" in given.only:
            labels_against_echo(site, table, given.runs)
        if table and "choice" in given.only:
            labels_against_choice(site, table, given.runs)
        if "questions" in given.only:
            questions(site, given.runs)
        if "repeats" in given.only:
            repeats(site, given.runs)
        if table and "accuracy" in given.only:
            accuracy(site, table, given.intents)


if __name__ == "__main__":
    main()
