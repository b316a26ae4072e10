"""A server that takes token ids, in process. It computes with transformers, and has the limits that vLLM has."""

from collections import Counter
from functools import cache

import llguidance
import llguidance.hf
import numpy as np
import torch
import transformers

from batchline.engine.requests import Refusal
from batchline.workers.remote.calls import Call, Counts
from batchline.workers.remote.tokens.drawing import Drawn, LookedUp, Scored, TokenServer
from batchline.workers.remote.tokens.exchanges import ByTokens


@cache
def _load(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return model, tokenizer, llguidance.hf.from_tokenizer(tokenizer, model.config.vocab_size)


def _call(answer):
    return Call("", {}, lambda _: answer)


def _score(logits, token, alternatives):
    logprobs = logits.log_softmax(0)
    values, tokens = logprobs.topk(alternatives)
    top = list(zip(tokens.tolist(), values.tolist(), strict=True))
    return logprobs[token].item(), top, int((logprobs >= logprobs[token]).sum())


class LocalTokenServer(TokenServer):
    """Owns a log of what it was asked to draw. `most_tokens` caps each run, and `rewrite` changes its grammar."""

    def __init__(self, folder, most_tokens=10**9, rewrite=lambda grammar: grammar):
        super().__init__()
        self.model, self.tokenizer, self.index = _load(folder)
        self.most_tokens, self.rewrite, self.drawings = most_tokens, rewrite, []
        self.by_tokens = ByTokens(self, "m", str(folder), folder, False)

    def run(self, requests):
        return list(map(self._answer, requests))

    def _answer(self, request):
        exchange, answers = self.by_tokens.exchange(request), None
        try:
            while True:
                answers = [call.read(b"") for call in exchange.send(answers)]
        except StopIteration as end:
            return end.value
        except Refusal as refusal:
            return refusal.result(request.id)

    def draw(self, model, drawing):
        assert len(drawing.stop) <= self.most_stops
        self.drawings.append(drawing)
        matcher = drawing.grammar and llguidance.LLMatcher(self.index, self.rewrite(drawing.grammar))
        random = torch.Generator().manual_seed(drawing.seed)
        ending = {*drawing.stop_tokens, *([] if drawing.ignore_eos else [self.tokenizer.eos_token_id])}
        tokens, scores = [], []
        while len(tokens) < min(drawing.max_tokens, self.most_tokens):
            logits = self.model(torch.tensor([drawing.prompt + tokens]), use_cache=False).logits[0, -1]
            edited = self._edited(logits.clone(), drawing, tokens, matcher)
            assert edited.max() > -torch.inf, "no token is left"
            if drawing.sampling.temperature:
                tokens.append(
                    int(torch.multinomial(self._chances(edited, drawing.sampling), 1, generator=random))
                )
            else:
                tokens.append(int(edited.argmax()))
            scores.append(_score(logits, tokens[-1], drawing.logprobs or 0))
            assert not matcher or matcher.consume_token(tokens[-1])
            if tokens[-1] in ending or any(stop in self.tokenizer.decode(tokens) for stop in drawing.stop):
                break
        return _call(Drawn(tokens, None if matcher or drawing.logprobs is None else scores, Counts()))

    def _edited(self, logits, drawing, tokens, matcher):
        sampling = drawing.sampling
        for token, bias in sampling.logit_bias.items():
            logits[int(token)] += bias
        repeating = transformers.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))
        logits = repeating(torch.tensor([drawing.prompt + tokens]), logits[None])[0]
        for token, count in Counter(tokens).items():
            logits[token] -= sampling.presence_penalty + sampling.frequency_penalty * count
        if sampling.allowed_token_ids:
            logits[np.setdiff1d(range(len(logits)), sampling.allowed_token_ids)] = -torch.inf
        if matcher:
            logits[np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: len(logits)] == 0] = -torch.inf
        return logits

    def _chances(self, logits, sampling):
        logits = logits[None] / sampling.temperature
        logits = transformers.TopKLogitsWarper(sampling.top_k or logits.shape[1])(None, logits)
        logits = transformers.TopPLogitsWarper(sampling.top_p)(None, logits)
        return transformers.MinPLogitsWarper(sampling.min_p)(None, logits)[0].softmax(0)

    def score(self, model, tokens, alternatives):
        logits = self.model(torch.tensor([tokens])).logits[0]
        scores = [_score(own, token, alternatives) for own, token in zip(logits, tokens[1:], strict=False)]
        return _call(Scored(scores, Counts()))

    def look_up(self, model, wanted):
        found = []
        for one in wanted:
            logprobs = self.model(torch.tensor([one.prompt])).logits[0, -1].log_softmax(0)
            found.append((one.key, {token: logprobs[token].item() for token in one.candidates}))
        return [_call(LookedUp(found, Counts()))]
