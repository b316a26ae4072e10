"""Refuse, before a job is made, questions that no row could answer. It loads neither torch nor transformers."""

from contextlib import suppress

from ...engine.grammars.validation import describe, output_check
from ...engine.requests import Refusal
from ...jobs.phases.aliases import resolve_model
from ...jobs.protocol.options import JobOptions
from ...models.checkpoints.files import find_description
from ...models.errors import ModelError
from ...storage.errors import Refused


def check_questions(options: JobOptions, aliases: dict[str, str]) -> None:
    for own in options.asking:
        _check_schemas(own)
        _check_labels(own, aliases)


def _check_schemas(options: JobOptions) -> None:
    for name, question in options.questions.items():
        try:
            if question.json_schema is not None:
                output_check(describe(("json", question.json_schema)))
        except Refusal as refusal:
            raise Refused(f"the question {name}: {refusal}") from None


def _check_labels(options: JobOptions, aliases: dict[str, str]) -> None:
    """Refuse labels that are the same tokens. Without a model's tokenizer.json, that is left to its workers."""
    for model in options.models if options.label_sets else ():
        with suppress(ModelError):
            path = find_description(resolve_model(model, aliases), options.revision) / "tokenizer.json"
            if path.exists():
                for labels in options.label_sets.values():
                    _refuse_alike(model, str(path), labels)


def _refuse_alike(model: str, path: str, labels: list[str]) -> None:
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(path)
    except Exception as error:  # it has no errors of its own
        raise ModelError(str(error)) from None
    tokenizer.no_truncation()
    label_of: dict[tuple[int, ...], str] = {}
    for label in labels:
        tokens = tuple(tokenizer.encode(label, add_special_tokens=False).ids)
        if (other := label_of.setdefault(tokens, label)) != label:
            raise Refused(
                f"the labels {other[:60]!r} and {label[:60]!r} are the same tokens to {model}. Rename one."
            )
