"""Name the kinds of phase in which a job learns, and what they note. The names are stored. It imports no NumPy."""

from typing import TypedDict

EXAMPLE_VECTORS = "example vectors"  # the embedder's, of the examples and of the labels' names
ROW_VECTORS = "row vectors"
HEAD = "head"  # the rows, for an embedding model whose vectors the fitted heads turn into labels
HELD_OUT = "held out"  # some examples, each asked as if it were a row
PROMPTED = "prompted"  # the rows, for a generating model, with examples in their prompts
TEACHING = "teaching"  # the rounds in which a cascade's large model labels rows for a head
DRAFTS = "drafts"  # the rows, with that head's labels

# What each of those that come before the job's own rows is busy with. Their rows are not counted as the job's.
PREPARING = {
    EXAMPLE_VECTORS: "embedding the examples",
    ROW_VECTORS: "embedding the rows",
    HELD_OUT: "trying held-out examples",
    TEACHING: "teaching the cascade's head",
}
EMBEDDING = (EXAMPLE_VECTORS, ROW_VECTORS)
LEARNING = (*PREPARING, HEAD, PROMPTED, DRAFTS)


class CrossValidation(TypedDict):
    """Say how often one question's examples were labelled right, each without its own help."""

    question: str | None  # of a task
    method: str  # "head", "nearest examples" or "shared examples"
    examples: int
    labels: int
    rows: int  # the examples that were judged
    accuracy: float
    interval: list[float]  # Wilson's, at 95%
