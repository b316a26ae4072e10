"""Draw one sample from a server, a run of tokens at a time, under the same rules as on our own engine.

Most samples are one run. Another follows where a rule takes over, such as a grammar after the thinking, and where the
server has stopped sooner than the row would.
"""

from collections.abc import Callable
from dataclasses import replace
from hashlib import blake2b

from ....engine.grammars.guides import Guides
from ....engine.prompts.prompt import Prompt
from ....engine.requests import Refusal, Request, Score
from ....engine.requests.tasks import Generate
from ....engine.sampling.detokenizer import Detokenizer
from ....engine.sampling.sampler import Draw
from ....engine.sampling.steering import Phase, Steering
from ....models.text.tokenizer import Tokenizer
from ..calls import Exchange, ignored, unsupported
from .drawing import Drawing, Drawn, Scored, TokenServer

FORBIDDING_BIAS = -100.0


class Sample:
    """Own one sample's tokens. The server only proposes them, and the engine's own detokenizer says where they end."""

    def __init__(
        self,
        server: TokenServer,
        model: str,
        request: Request,
        prompt: Prompt,
        tokenizer: Tokenizer,
        guides: Callable[[], Guides],
        seed: str,
    ) -> None:
        assert isinstance(request.task, Generate)
        self.cached: int | None = None  # of its prompt's tokens
        self._server = server
        self._model = model
        self._task = request.task
        self._sampling = request.sampling
        self._prompt = prompt
        self._end_tokens = tokenizer.end_tokens
        self._seed = seed
        self._logprobs = request.task.logprobs
        if (
            self._logprobs is None and request.sampling.best_of > request.sampling.n
        ):  # samples are ranked by them
            self._logprobs = 0
        self._guides = guides() if prompt.grammar else None
        self._guide = self._guides.begin(prompt.grammar) if self._guides and prompt.grammar else None
        self._steering = prompt.rules and Steering(prompt.rules, self._guide, tokenizer.pieces)
        self._new_text = lambda: Detokenizer(
            self._task, prompt, tokenizer, request.input.messages is not None
        )
        self.text = self._new_text()
        self._draws: list[Draw] = []
        self._is_in_grammar = (
            False  # it has tokens of its answer, so a run could not start at the grammar's beginning
        )
        self._banned: list[int] = []  # from being the next token, since each would finish a bad word

    def draw(self) -> Exchange["Sample"]:
        steering = self._steering
        while not self.text.finish_reason:
            if steering and steering.forced:
                self._append(steering.forced[0], None)
            elif steering and self._guide and (outside := steering.outside_grammar) is not None:
                # One token shows whether the model wants to think, or to break the line, before its answer.
                drawn = (yield from self._run(1)) if outside else None
                if drawn and drawn.tokens[0] in outside:
                    self._take(drawn)
                else:
                    steering.begin_answer()
            else:
                self._take((yield from self._run(1 if self._banned else steering and steering.thinking_left)))
        if self._logprobs is not None and not all(draw.score for draw in self._draws):
            yield from self._score_again(self._logprobs)
        return self

    def _run(self, most: int | None) -> Exchange[Drawn]:
        if self._is_in_grammar:
            problem = "the engine stopped in the middle of a structured answer, and cannot go on from there"
            raise unsupported("max_tokens", f"{problem}. Does it limit the tokens of an answer?")
        [drawn] = yield [self._server.draw(self._model, self._drawing(most))]
        if not drawn.tokens:
            raise Refusal(
                "the engine gave no token ids for this row. It may need an upgrade.", code="server_error"
            )
        if self.cached is None:
            self.cached = min(drawn.counts.cached, len(self._prompt.tokens))
        return drawn

    def _drawing(self, most: int | None) -> Drawing:
        task, rules, tokens = self._task, self._prompt.rules, self.text.tokens
        phase = self._steering.phase if self._steering else Phase.ANSWERING
        left = self._prompt.max_tokens - len(tokens)
        max_tokens = min(most or left, left)
        min_tokens = min(max(task.min_tokens - len(tokens), 0), max_tokens)
        stop = [] if min_tokens else task.stop  # within its first tokens, a stop is only text
        stop_tokens = [*task.stop_token_ids, *(() if task.ignore_eos else self._end_tokens)]
        banned = [*self._banned, *(word[0] for word in rules.bad_words if len(word) == 1)] if rules else []
        if self._guide and phase is Phase.THINKING and rules and (thinking := rules.thinking):
            banned += rules.ending_tokens  # since it owes an answer
            if len(thinking.closer_tokens) == 1:
                stop_tokens = [*stop_tokens, *thinking.closer_tokens]
            stop = [thinking.closer, *stop]
        sampling = self._sampling
        if banned:
            sampling = replace(
                sampling, logit_bias=sampling.logit_bias | dict.fromkeys(map(str, banned), FORBIDDING_BIAS)
            )
        grammar = self._prompt.grammar if phase is Phase.ANSWERING else None
        seed = blake2b(f"{self._seed}/{len(tokens)}/{len(self._banned)}".encode(), digest_size=7).digest()
        return Drawing(
            prompt=self._prompt.tokens + tokens,
            max_tokens=max_tokens,
            sampling=sampling,
            seed=int.from_bytes(seed),
            min_tokens=min_tokens,
            stop=stop[: self._server.most_stops],
            stop_tokens=sorted(set(stop_tokens)),
            ignore_eos=task.ignore_eos and not grammar,
            grammar=self._guides.as_lark(grammar) if self._guides and grammar else None,
            logprobs=self._logprobs,
        )

    def _take(self, drawn: Drawn) -> None:
        """Append a run's tokens, up to the first after which the server's next one cannot be right."""
        steering = self._steering
        scores = drawn.scores if drawn.scores and len(drawn.scores) == len(drawn.tokens) else None
        for at, token in enumerate(drawn.tokens):
            if steering and token in steering.finishing_bad_words():
                if self._is_in_grammar or token in self._banned:
                    raise unsupported("bad_words", "the engine cannot keep bad_words out of this answer")
                self._banned.append(token)
                return
            if self._sampling.allowed_token_ids and token not in self._sampling.allowed_token_ids:
                raise ignored("allowed_token_ids")
            phase = steering and steering.phase
            self._append(token, scores[at] if scores else None)
            is_taken_over = steering and (steering.forced or (self._guide and steering.phase is not phase))
            if self.text.finish_reason or is_taken_over:
                return

    def _append(self, token: int, score: Score | None) -> None:
        self._banned = []
        draw = Draw(token, score)
        is_answer = not self._steering or self._steering.accept(token)
        if is_answer and self._guides and self._guide:
            self._is_in_grammar = True
            # A server's own back end may allow more, such as spaces. The answer is then only checked once it has ended.
            errors: dict[int, str] = {}
            draw.complete = bool(self._guides.accept({0: self._guide}, [token], errors))
            draw.complete |= bool(errors) and token in self._end_tokens
        self._draws.append(draw)
        self.text.append(draw)

    def _score_again(self, alternatives: int) -> Exchange[None]:
        """Get the scores that no run gave, such as those of forced tokens, by scoring the sample as a prompt."""
        scored: Scored = yield from score(
            self._server, self._model, self._prompt.tokens + self.text.tokens, alternatives
        )
        self.text = self._new_text()
        for draw, own in zip(self._draws, scored.scores[len(self._prompt.tokens) - 1 :], strict=True):
            self.text.append(replace(draw, score=own))


def score(server: TokenServer, model: str, tokens: list[int], alternatives: int) -> Exchange[Scored]:
    """Score each of some tokens but the first."""
    [scored] = yield [server.score(model, tokens, alternatives)]
    if len(scored.scores) != len(tokens) - 1:
        raise ignored("prompt_logprobs")
    return scored
