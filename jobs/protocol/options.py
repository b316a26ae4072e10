"""Define the options that a job is submitted with."""

from collections import Counter
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, ValidationError

from ...storage.errors import Refused
from .fields import fields_of
from .lessons import Lesson
from .parameters import MAX_LABEL_LENGTH, Labels, check_given, stated
from .pipelines import INPUT, Phase

QUEUE_NAME = r"^[A-Za-z0-9][\w.-]{0,63}$"
BLANK = "blank"  # as a calibration. Any other names a column
MODEL_OPTIONS = ("model", "cascade", "embedder")  # those that name one
INTERNAL = ("blank", "lesson", "labels_found")  # the options that batchline works out, and no user states
SHEET_COLUMN = "gold"  # as `review` writes it. It holds the labels of examples whose column is not named
OTHER_SHEET_COLUMN = "review_gold"  # in its place, where the prompt itself shows a column called gold
SHEET_ID_COLUMN = "review_id"
MAX_EXAMPLE_FILES = 100
DEFAULT_AGREEMENT = 0.95
MAX_QUESTIONS = 100
MAX_SAMPLE = 1_000_000


def _share(value: Any) -> Any:
    """Read a share such as 5%. Refuse a bare 5, which could be rows or percent, and a bare 1, which could be all."""
    if isinstance(value, str) and value.strip().endswith("%"):
        return float(value.strip().removesuffix("%").replace(",", ".")) / 100
    if isinstance(value, str) and not 0 <= float(value) < 1:
        raise ValueError("should be a share of the rows, such as 5%")
    return value


def _fraction(value: Any) -> Any:
    return _share(value) if isinstance(value, str) and value.strip().endswith("%") else value


Descriptions = dict[str, Annotated[str, Field(min_length=1, max_length=MAX_LABEL_LENGTH)]]  # by label
ExampleFiles = Annotated[list[Annotated[str, Field(min_length=1)]], Field(max_length=MAX_EXAMPLE_FILES)]
Name = Annotated[str, Field(min_length=1)]


class Question(BaseModel):
    """Hold one question of a task. With neither labels nor a schema, its answer is free text."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    ask: Annotated[str, Field(min_length=1)]  # --labels makes a question that has none
    labels: Labels | None = None
    json_schema: dict[str, JsonValue] | None = None
    max_tokens: Annotated[int, Field(ge=1, le=10**9)] | None = None
    calibrate: str | None = None
    descriptions: Descriptions = {}
    examples: ExampleFiles = []  # with none, its examples are the input's own rows that have a gold label
    gold: Name | None = None  # the column with the examples' labels

    @property
    def has_examples(self) -> bool:
        return bool(self.examples or self.gold)

    def columns(self, name: str) -> list[str]:
        """Name the question's columns in a table of results."""
        fields = fields_of(self.json_schema) if self.json_schema else []
        own = [field.column(name) for field in fields if field.path]
        return [name, f"{name}_confidence"] if self.labels or self.has_examples else [name, *own]


class JobOptions(BaseModel):
    """Hold what applies to every row of a job. They are stored with it, so their names are a stored format."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    model: str | None = None
    revision: Annotated[str, Field(pattern=r"^\w[\w./-]{0,199}$")] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    set: dict[str, JsonValue] = {}
    default: dict[str, JsonValue] = {}
    priority: Annotated[int, Field(ge=-1_000_000, le=1_000_000)] = 0
    queue: Annotated[str, Field(pattern=QUEUE_NAME)] = "default"
    strict: bool = False
    profile: Literal["trace", "torch"] | None = None
    reuse: bool = False
    max_failed: Annotated[float, BeforeValidator(_share), Field(ge=0, le=1)] | None = None
    encoding: str | None = None
    examples_encoding: str | None = None
    quoting: bool | None = None  # in a CSV. None: yes, but refuse a file where that is in doubt
    documents: bool = False  # each file is a row, with the columns `path` and `text`
    template: str | None = None
    system: str | None = None
    raw: bool = False  # the template makes a bare prompt, on a chat model too
    query: str | None = None  # a template too, for the first text of a pair
    generation_config: bool = False
    name: Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f]{1,200}$")] | None = None
    labels: Labels | None = None
    descriptions: Descriptions = {}
    examples: ExampleFiles = []
    gold: Name | None = None
    embedder: str | None = None  # it finds nearest examples, or is the same as `model` or `cascade`
    lesson: Lesson | None = None
    labels_found: list[str] = []  # the questions whose labels are their examples', since none were stated
    questions: Annotated[dict[str, Question], Field(max_length=MAX_QUESTIONS)] = {}
    calibrate: str | None = None
    blank: dict[str, JsonValue] | None = None  # the template's row, with "N/A" for its columns
    skip_empty: bool = False
    sample: Annotated[int, Field(ge=1, le=MAX_SAMPLE)] | None = None
    cascade: str | None = None  # the small model
    agreement: Annotated[float, BeforeValidator(_fraction), Field(ge=0.5, le=0.999)] = DEFAULT_AGREEMENT
    phases: list[Phase] = []  # of a pipeline. They hold all that concerns models and prompts

    def of_phase(self, phase: Phase) -> "JobOptions":
        """Return the options with which one phase of a pipeline runs."""
        return self.overlaid(phase.options | {"phases": []})

    @property
    def asking(self) -> list["JobOptions"]:
        """List the options of each phase of a pipeline that asks a model, or for any other job just these."""
        return (
            [self.of_phase(phase) for phase in self.phases if phase.asks_a_model] if self.phases else [self]
        )

    @property
    def origins(self) -> dict[str, str]:
        """Map each table of a pipeline to the one that its rows' lines are of: the input, or else a query's."""
        origins = {INPUT: INPUT}
        for phase in self.phases:
            origins[phase.name] = phase.name if phase.sql else origins[phase.source]
        return origins

    @property
    def wording(self) -> str:
        """Join all the text in which a pipeline can name a column."""
        return "\n".join(phase.wording for phase in self.phases)

    @property
    def models(self) -> list[str]:
        """List the models that the options name, the job's own first."""
        return list(dict.fromkeys(name for option in MODEL_OPTIONS if (name := getattr(self, option))))

    @property
    def labels_by_vectors(self) -> bool:
        """Say whether the job's own model is an embedding model that is to give labels."""
        return self.embedder is not None and self.embedder == self.model

    @property
    def cascade_learns(self) -> bool:
        """Say whether the job's small model is an embedding model, which first learns from the large one."""
        return self.embedder is not None and self.embedder == self.cascade

    @property
    def asked(self) -> dict[str, Question]:
        """Map each question's name to the question. --labels is one, with no name and nothing to add to the prompt."""
        if self.questions or not (self.labels or self.examples or self.gold):
            return self.questions
        return {"": Question.model_construct(ask="", labels=self.labels, descriptions=self.descriptions)}

    @property
    def taught(self) -> dict[str, Question]:
        """Map each question that has examples to itself, with the job's files and column where it states none."""
        if not (self.examples or self.gold or self.questions):
            return {}
        own = [name for name, question in self.asked.items() if question.has_examples]
        return {
            name: question.model_copy(
                update={
                    "examples": question.examples or self.examples,
                    "gold": question.gold or self.gold or SHEET_COLUMN,
                }
            )
            for name, question in self.asked.items()
            if name in own or name in self._takers()
        }

    def _takers(self) -> list[str]:
        """List the questions that the job's own examples could be meant for, unless another has taken them up."""
        own = [question for question in self.asked.values() if question.has_examples]
        has_free_gold = self.gold and all(question.gold not in (None, self.gold) for question in own)
        if not (has_free_gold or (self.examples and not own)):
            return []
        others = [name for name, question in self.asked.items() if not question.has_examples]
        return [name for name in others if self.asked[name].labels] or others or list(self.asked)

    @property
    def example_files(self) -> list[str]:
        return list(dict.fromkeys(file for question in self.taught.values() for file in question.examples))

    def with_labels(self, found: dict[str, list[str]]) -> "JobOptions":
        """Return these options with the labels that some questions' examples have."""
        unstated = {"labels_found": [name for name in found if not self.asked[name].labels]}
        if not self.questions:
            return self.model_copy(update={"labels": found.get("", self.labels)} | unstated)
        questions = {
            name: question.model_copy(update={"labels": found.get(name, question.labels)})
            for name, question in self.questions.items()
        }
        return self.model_copy(update={"questions": questions} | unstated)

    @property
    def label_sets(self) -> dict[str, list[str]]:
        """Map the name of each question that has labels to those."""
        return {name: question.labels for name, question in self.asked.items() if question.labels}

    @property
    def calibrations(self) -> dict[str, str]:
        """Map each calibrated question to its method: `blank`, or a gold column's name."""
        own = {
            name: question.calibrate or self.calibrate
            for name, question in self.asked.items()
            if question.labels
        }
        return {name: how for name, how in own.items() if how}

    @property
    def overrides(self) -> dict[str, Any]:
        """Collect the parameters that take the place of every row's own."""
        named = {"model": self.model, "candidate_labels": self.labels}
        return stated(self.set) | {name: value for name, value in named.items() if value}

    @classmethod
    def checked(cls, given: dict[str, Any]) -> "JobOptions":
        try:
            options = cls(**{name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"] if first["loc"][0] == "questions" else first["loc"][:1]))
            if first["type"] == "extra_forbidden" and len(first["loc"]) == 1:
                advice = (
                    "A row's parameters go in `set`, as in set={'max_tokens': 50, 'guided_json': SCHEMA}."
                )
                raise Refused(f"there is no job option {place[:60]}. {advice}") from None
            raise Refused(f"job option {place}: {first['msg'].removeprefix('Value error, ')}") from None
        if options.system is not None and options.template is None:
            raise Refused(
                "--system goes with --template. In a file of chat rows, each row has its own messages."
            )
        if options.documents and options.template is None and not options.phases:
            raise Refused("--documents goes with --template, as in --template 'Sum up: {{ text }}'.")
        if options.query is not None and (options.template is None or options.system is not None):
            raise Refused(
                "--query goes with --template, which makes the text to score, and not with --system."
            )
        if options.raw and (options.template is None or options.system is not None):
            raise Refused("--raw goes with --template, and not with --system or a task's questions.")
        check_given("--set", options.set)
        check_given("--default", options.default)
        if problem := _question_problem(options) or _labelling_problem(options) or _learning_problem(options):
            raise Refused(problem)
        return options

    def overlaid(self, others: dict[str, Any] | None) -> "JobOptions":
        """Return these options with some others, such as a phase's own, in their place."""
        return JobOptions(**self.stored() | others) if others else self

    def stored(self) -> dict[str, Any]:
        """Return the options but for their defaults, so that adding an option changes no older job's identity."""
        return self.model_dump(exclude_defaults=True)


def _question_problem(options: JobOptions) -> str | None:
    if not options.questions:
        return None
    if options.template is None:
        return 'a task needs a template, such as "Ticket: {{ text }}".'
    if options.labels or options.query:
        return f"a task has its own questions, so leave {'--labels' if options.labels else '--query'} out."
    if (options.default | options.set).get("n", 1) != 1:
        return "a task has one answer to each question, so it cannot go with n."
    columns = Counter(["error", "answered_by"])
    for name, question in options.questions.items():
        if not name.strip():
            return "a question has no name. Give it one, as in [questions.topic]."
        if (question.labels or name in options.taught) and question.json_schema is not None:
            return f"the question {name} has both labels and a schema. Keep one."
        if question.calibrate and not question.labels:
            return f"the question {name} has no labels to calibrate."
        if "{{" in question.ask:
            return f"the question {name} uses a column. Put that in the template, which comes before every question."
        columns.update(question.columns(name))
    [(column, count)] = columns.most_common(1)
    return f"two columns of the results would be called {column!r}. Rename a question." if count > 1 else None


def _labelling_problem(options: JobOptions) -> str | None:
    columns = [how for how in options.calibrations.values() if how != BLANK]
    if options.skip_empty and options.template is None:
        return "--skip-empty goes with --template."
    if options.calibrate and not (options.label_sets or options.taught):
        return "--calibrate goes with --labels, or with a task's labels."
    if BLANK in options.calibrations.values() and options.template is None:
        return "--calibrate blank goes with --template, whose columns it leaves blank."
    if len(set(columns)) < len(columns):
        return (
            'one column cannot calibrate two questions. In the task, give each its own calibrate = "COLUMN".'
        )
    if not options.cascade:
        return "--agreement goes with --cascade." if options.agreement != DEFAULT_AGREEMENT else None
    if not options.model or not _only_labels(options):
        return "--cascade needs --model for the large model, and --labels or a task whose questions all have labels."
    if options.revision or columns:
        return "--cascade goes with neither --revision nor --calibrate COLUMN, since each would suit only one model."
    return None


def _only_labels(options: JobOptions) -> bool:
    """Say whether the job has questions, and all have labels or will get them from their examples."""
    return bool(options.asked) and options.asked.keys() <= options.label_sets.keys() | options.taught.keys()


def _learning_problem(options: JobOptions) -> str | None:
    taught = options.taught
    for question in options.asked.values():
        if question.labels and (strays := question.descriptions.keys() - set(question.labels)):
            return f"{min(strays)[:60]!r} has a description, and is none of the labels."
    if len(takers := options._takers()) > 1 or (takers and options.asked[takers[0]].has_examples):
        return 'it is not clear which question the examples are for. In the task, give it its own gold = "COLUMN".'
    if taught and options.template is None:
        return "examples need a --template such as '{{ text }}', which makes their texts and the rows'."
    if taught and options.query:
        return "examples do not go with --query."
    if taught and not options.model:
        return "examples need a --model to learn from them."
    if taught and (options.calibrate or any(question.calibrate for question in taught.values())):
        return "examples calibrate the labels themselves. Leave --calibrate out."
    if options.labels_by_vectors:
        if not _only_labels(options):
            return f"{options.model} makes embeddings, so every question needs labels or examples."
        if options.cascade:
            return f"{options.model} makes embeddings, so it needs no --cascade. Name the large model with --model."
        if BLANK in options.calibrations.values():
            return f"{options.model} makes embeddings, which --calibrate blank does not suit. Give it --examples."
    elif options.embedder and not (taught or options.cascade_learns):
        return "--embedder finds each row's nearest examples, so it goes with --examples or --gold."
    return None
