"""What a cascade saves on real models, and how many of its labels are the large model's. No time is measured."""

from batchline.jobs.labelling.learning.examples import DEFAULT_EMBEDDER
from tests.support.ranks import SMOL

from ..tables import Plan, Table
from .labelling import by_intent, fresh_client

# An intent's topic is the first of these in its name.
TOPICS = (
    "transfer",
    "top_up",
    "exchange",
    "cash",
    "card",
)
EXAMPLES = 4  # of each intent, for the large model


def measure(plan: Plan) -> Table:
    examples, rows = [], []
    for intent, own in list(by_intent(plan.labelled).items())[: plan.size(1000, 7)]:
        topic = next((one for one in TOPICS if one in intent), "other")
        examples += [{"text": row["text"], "topic": topic} for row in own[:EXAMPLES]]
        rows += [
            {"text": row["text"], "topic": topic} for row in own[EXAMPLES : plan.size(len(own), EXAMPLES + 2)]
        ]
    options = {
        "model": SMOL,
        "template": "{{ text }}",
        "examples": examples,
        "gold": "topic",
        "reuse": True,
        "seed": 0,
    }
    found = []
    with fresh_client() as client, client.session(progress=False, device="cpu", **options) as session:
        session.run(rows, name="large")
        found.append(
            ["The large model alone", "0%", "100%", f"{client.evaluate('large', 'topic')['accuracy']:.1%}"]
        )
        for agreement in (0.95, 0.9):
            session.run(rows, name="cascade", cascade=DEFAULT_EMBEDDER, agreement=agreement)
            decision = client.status("cascade")["cascade"]
            assert decision
            print(f"  {decision}", flush=True)
            shares = decision["saved"], client.compare("cascade", "large")["agreement"]
            shares += (client.evaluate("cascade", "topic")["accuracy"],)
            found.append([f"`--agreement {agreement}`", *(f"{share:.1%}" for share in shares)])
    return Table(
        [f"{len(rows):,} messages", "Answered by the head", "Same as the large model", "Right"], found
    )
