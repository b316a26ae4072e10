"""Draw one sample from a server, a run of tokens at a time, under the same rules as on our own engine.

Most samples are one run. Another follows where a rule takes over, such as a grammar after the thinking, and where the
server has stopped sooner than the row would. A token that our own engine would have forbidden ends its run, and is
drawn again from among those that are allowed. That leaves each of them the chance that a mask gives it.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from hashlib import blake2b

import numpy as np

from ....engine.grammars.guides import Guides
from ....engine.prompts.input_processor import InputProcessor
from ....engine.prompts.prompt import Prompt
from ....engine.requests import Refusal, Request, Sampling, Score
from ....engine.requests.tasks import Generate
from ....engine.sampling.detokenizer import Detokenizer
from ....engine.sampling.sampler import Draw
from ....engine.sampling.steering import Steering
from ..calls import Exchange, ignored
from .drawing import MOST_LISTED, Drawing, Drawn, Scored, TokenServer

FORBIDDING_BIAS = -100.0
SHORTEST_RUN = 4  # tokens, where the rest of a longer one would probably be thrown away


class Sample:
    """Own one sample's tokens. The server only proposes them, and the engine's own detokenizer says where they end.

    A server can follow a grammar only from its beginning. Any later run in one is free, and is checked here.
    """

    def __init__(
        self,
        server: TokenServer,
        model: str,
        request: Request,
        prompt: Prompt,
        inputs: InputProcessor,
        guides: Callable[[], Guides],
        seed: str,
    ) -> None:
        assert isinstance(request.task, Generate)
        self.cached: int | None = None  # of its prompt's tokens
        self._server = server
        self._model = model
        self._task = task = request.task
        self._sampling = sampling = request.sampling
        self._prompt = prompt
        self._end_tokens = inputs.tokenizer.end_tokens
        self._vocabulary = inputs.vocabulary
        self._seed = seed
        is_ranked = sampling.best_of > sampling.n  # by its logprobs
        self._logprobs = 0 if task.logprobs is None and is_ranked else task.logprobs
        self._guides = guides
        self._guide = guides().begin(prompt.grammar) if prompt.grammar else None
        self._steering = prompt.rules and Steering(prompt.rules, self._guide, inputs.tokenizer.pieces)
        is_chat = request.input.messages is not None
        self._new_text = lambda: Detokenizer(task, prompt, inputs.tokenizer, is_chat)
        self.text = self._new_text()
        self._draws: list[Draw] = []
        self._runs = 0
        # A server that had both a grammar and a list of tokens might be left with no token at all.
        self._can_send_grammar = not sampling.allowed_token_ids
        self._reach = SHORTEST_RUN if self._guide and not self._can_send_grammar else None  # of a free run

    def draw(self) -> Exchange["Sample"]:
        steering = self._steering
        while not self.text.finish_reason:
            if steering and steering.forced:
                self._append(steering.forced[0], None)
            elif steering and self._guide and (outside := steering.outside_grammar) is not None:
                # One token shows whether the model wants to think, or to break the line, before its answer.
                first = (yield from self._draw_one(self._allowed())) if outside else None
                if first and first[0] in outside:
                    self._append(*first)
                else:
                    steering.begin_answer()
            elif self._is_guided and not self._can_send_grammar and (allowed := self._allowed()).sum() == 1:
                self._append(int(allowed.argmax()), None)
            else:
                drawing = self._next_run()
                if not self._take((yield from self._ask(drawing)), bool(drawing.grammar)):
                    self._append(*(yield from self._draw_one(self._allowed())))
        if self._logprobs is not None and not all(draw.score for draw in self._draws):
            yield from self._score_again(self._logprobs)
        return self

    @property
    def _is_guided(self) -> bool:
        """Tell whether its grammar has a say in the next token."""
        return self._steering.asks_guide if self._steering else bool(self._guide)

    def _allowed(self) -> np.ndarray:
        """Work out our own engine's mask for the next token, as bool [vocabulary]."""
        if self._guide and self._is_guided:
            bits = self._guides().allowed([self._guide])[0].view(np.uint32)
        else:
            bits = np.full(-(-self._vocabulary // 32), 0xFFFFFFFF, np.uint32)
        if self._steering:
            self._steering.restrict(bits)
        return np.unpackbits(bits.view(np.uint8), count=self._vocabulary, bitorder="little").view(bool)

    def _allows(self, token: int, under_grammar: bool) -> bool:
        """Tell whether a token may come next. A mask is made only where a quick look leaves some doubt."""
        is_in_doubt = bool(self._steering and self._steering.may_forbid(token))
        if self._guide and self._is_guided:
            is_in_doubt = is_in_doubt or not (under_grammar and self._guide.seems_to_allow(token))
        return not is_in_doubt or bool(self._allowed()[token])

    def _next_run(self) -> Drawing:
        task, rules, steering = self._task, self._prompt.rules, self._steering
        grammar = self._prompt.grammar if self._is_guided and self._can_send_grammar else None
        left = self._prompt.max_tokens - len(self._draws)
        # These are a run of their own, since a server that caps its answers refuses a min_tokens over the cap.
        owed = max(task.min_tokens - len(self._draws), 0)
        limits = [left] if grammar else [left, owed, steering and steering.thinking_left, self._reach]
        stop = [] if owed else task.stop  # within its first tokens, a stop is only text
        stop_tokens = [*(() if task.ignore_eos else self._end_tokens), *task.stop_token_ids]
        banned = [word[0] for word in rules.bad_words if len(word) == 1] if rules else []
        thinking = rules.thinking if rules and self._guide and not self._is_guided else None
        if rules and (thinking or (owed and not grammar)):  # an answer must follow such thinking
            banned = [*rules.ending_tokens, *banned]
        if thinking:
            if len(thinking.closer_tokens) == 1:
                stop_tokens = [*thinking.closer_tokens, *stop_tokens]
            stop = [thinking.closer, *stop]
        allowed = self._sampling.allowed_token_ids
        return replace(
            self._drawing(self._settings(banned, allowed if len(allowed or ()) <= MOST_LISTED else None)),
            max_tokens=min(filter(None, limits)),
            stop=stop[: self._server.most_stops],
            stop_tokens=list(dict.fromkeys(stop_tokens)),
            ignore_eos=task.ignore_eos and not grammar,
            grammar=grammar and self._guides().as_lark(grammar),
        )

    def _drawing(self, sampling: Sampling) -> Drawing:
        """Ask for the next token, with a seed that no other run has."""
        self._runs += 1
        seed = int.from_bytes(blake2b(f"{self._seed}/{self._runs}".encode(), digest_size=7).digest())
        return Drawing(self._prompt.tokens + self.text.tokens, 1, sampling, seed, logprobs=self._logprobs)

    def _settings(self, banned: Sequence[int], allowed: list[int] | None) -> Sampling:
        """Add a run's bans to the row's settings, and the penalties of earlier runs, which a server sees as prompt."""
        sampling = self._sampling
        added = dict.fromkeys(map(str, banned), FORBIDDING_BIAS)
        if sampling.presence_penalty or sampling.frequency_penalty:
            for token, count in Counter(map(str, self.text.tokens)).most_common():
                penalty = sampling.presence_penalty + sampling.frequency_penalty * count
                added.setdefault(token, sampling.logit_bias.get(token, 0) - penalty)
        room = max(MOST_LISTED - len(sampling.logit_bias), 0)
        if not added and allowed is sampling.allowed_token_ids:
            return sampling
        bias = sampling.logit_bias | dict(list(added.items())[:room])
        return replace(sampling, logit_bias=bias, allowed_token_ids=allowed)

    def _ask(self, drawing: Drawing) -> Exchange[Drawn]:
        [drawn] = yield [self._server.draw(self._model, drawing)]
        if not drawn.tokens:
            message = "the engine gave no token ids for this row. It may need an upgrade."
            raise Refusal(message, code="server_error")
        if min(drawn.tokens) < 0 or max(drawn.tokens) >= self._vocabulary:
            message = "the engine gave a token that the model does not have. Does it hold another model?"
            raise Refusal(message, code="server_error")
        if self.cached is None:
            self.cached = min(drawn.counts.cached, len(self._prompt.tokens))
        return drawn if len(drawn.scores or ()) == len(drawn.tokens) else drawn._replace(scores=None)

    def _draw_one(self, allowed: np.ndarray) -> Exchange[tuple[int, Score | None]]:
        """Draw one token under a mask. A ban is tried first where that is the shorter list, though it can fail."""
        count = int(allowed.sum())
        if not count:
            advice = "Do allowed_token_ids, bad_words and any structured output leave one?"
            raise Refusal(f"no token can come next. {advice}", code="server_error")
        if count == 1:
            return int(allowed.argmax()), None
        for bans in (True, False) if len(allowed) - count < min(count, MOST_LISTED) else (False,):
            listed = np.flatnonzero(allowed != bans).tolist()
            sampling = self._settings(listed, None) if bans else self._settings((), listed)
            drawn = yield from self._ask(self._drawing(sampling))
            if allowed[drawn.tokens[0]]:
                return drawn.tokens[0], drawn.scores[0] if drawn.scores else None
        raise ignored("allowed_token_ids")

    def _take(self, drawn: Drawn, under_grammar: bool) -> bool:
        """Append a run's tokens, for as long as they can be right. Returns False if it stops at a forbidden one."""
        steering, before = self._steering, len(self._draws)
        # The server adds a presence penalty to such a token once it has drawn it, and so it then has two.
        penalised = set(self.text.tokens) if self._sampling.presence_penalty else ()
        is_allowed = True
        for at, token in enumerate(drawn.tokens):
            if not (is_allowed := self._allows(token, under_grammar)):
                if under_grammar and self._is_spaced_freely(drawn.tokens[at:]):
                    self._append_unguided(drawn, at)
                    return True
                break
            phase = steering and steering.phase
            self._append(token, drawn.scores[at] if drawn.scores else None)
            is_taken_over = steering and (steering.forced or (self._guide and steering.phase is not phase))
            if self.text.finish_reason or is_taken_over or token in penalised:
                break
        kept = len(self._draws) - before
        if self._reach or under_grammar or kept < len(drawn.tokens):
            self._reach = max(2 * kept, SHORTEST_RUN)
        return is_allowed

    def _is_spaced_freely(self, rest: list[int]) -> bool:
        """Tell whether a whole answer goes on as only the server's own back end allows, which is with other spaces."""
        assert self._guide
        has_no_rule = not self._steering or self._steering.is_spent
        is_whole = rest[-1] in self._end_tokens
        return has_no_rule and is_whole and not self._guide.matcher.validate_tokens(rest[:1])

    def _append_unguided(self, drawn: Drawn, start: int) -> None:
        """Append the rest of a whole answer, which is then checked against its row like any other."""
        for at, token in enumerate(drawn.tokens[start:], start):
            if not self.text.finish_reason:
                self._draws.append(Draw(token, drawn.scores[at] if drawn.scores else None))
                self._draws[-1].complete = token in self._end_tokens
                self.text.append(self._draws[-1])

    def _append(self, token: int, score: Score | None) -> None:
        draw = Draw(token, score)
        is_answer = not self._steering or self._steering.accept(token)
        if is_answer and self._guide:
            self._can_send_grammar = False
            errors: dict[int, str] = {}
            draw.complete = bool(self._guides().accept({0: self._guide}, [token], errors))
            if errors:
                raise Refusal(errors[0], code="server_error")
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
