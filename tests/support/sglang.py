"""A stand-in for SGLang's server, which computes with transformers. It draws only greedily, and keeps no grammar."""

import threading

import torch
import transformers

from .scripted_server import ScriptedServer, listing


class StandIn(ScriptedServer):
    def __init__(self, folder, auto=transformers.AutoModelForCausalLM, through=lambda _, value: value):
        """`through` gets the name and the value of each message, and returns it as SGLang's own model of it would."""
        super().__init__(script=self._answer)
        self._through = through
        self._model = auto.from_pretrained(folder, attn_implementation="eager").requires_grad_(False)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self._computing = threading.Lock()
        models = listing("sglang", "served", root="served", max_model_len=200)
        models["data"] += listing("sglang", "tuned", root="/adapter", parent="served")["data"]
        info = {"model_path": str(folder), "tokenizer_path": str(folder)}
        self.pages = {
            "/v1/models": (200, through("OpenAiModelList", models)),
            "/model_info": (200, through("GetModelInfoResponse", info)),
        }

    def _answer(self, body):
        if body.path == "/tokenize":  # which is no row's call
            self.calls.pop()
            return 200, {"tokens": self._tokenizer.encode(body["prompt"], add_special_tokens=False)}
        route = {"/generate": self._generate, "/encode": self._encode, "/v1/rerank": self._rerank}.get(
            body.path
        )
        try:
            with self._computing:
                return (200, route(body)) if route else (404, {"detail": "Not Found"})
        except ValueError as error:
            return 400, {"error": {"message": str(error)}}

    def _generate(self, body):
        self._through("GenerateRequest", dict(body))
        prompt, settings = body["input_ids"], body["sampling_params"]
        if len(prompt) + settings["max_new_tokens"] > 200:
            raise ValueError("Requested token count exceeds the model's maximum context length.")
        ends = {self._tokenizer.eos_token_id, *settings.get("stop_token_ids", ())}
        output, rows, finish = [], [], {"type": "length", "length": settings["max_new_tokens"]}
        while finish["type"] == "length" and len(output) < settings["max_new_tokens"]:
            logits = self._logits(prompt + output)[-1]
            for token, bias in (settings.get("logit_bias") or {}).items():
                logits[int(token)] += bias
            if len(output) < settings.get("min_new_tokens", 0):
                logits[list(ends)] = -torch.inf
            rows.append((logits / (settings["temperature"] or 1)).log_softmax(0))
            output.append(int(logits.argmax()))
            met = [stop for stop in settings.get("stop", ()) if stop in self._tokenizer.decode(output)]
            if met or (output[-1] in ends and not settings.get("ignore_eos")):
                finish = {"type": "stop", "matched": met[0] if met else output[-1]}
        facts = {"finish_reason": finish, "prompt_tokens": len(prompt), "completion_tokens": len(output)}
        if body.get("return_logprob"):
            facts |= _logprobs("output", output, rows, body)
            if body.get("logprob_start_len") == 0:
                facts |= _logprobs("input", prompt, [None, *self._logits(prompt)[:-1].log_softmax(1)], body)
        answer = {"text": self._tokenizer.decode(output), "output_ids": output, "meta_info": facts}
        return self._through("GenerateResponse", answer)

    def _logits(self, tokens):
        return self._model(torch.tensor([tokens])).logits[0]

    def _encode(self, body):
        self._through("EmbeddingReqInput", dict(body))
        return [self._pooled("embedding", input_ids=torch.tensor([tokens])) for tokens in body["input_ids"]]

    def _rerank(self, body):
        self._through("OpenAiRerankRequest", dict(body))
        options = {"return_tensors": "pt", "return_token_type_ids": True}
        pairs = [self._tokenizer(body["query"], text, **options) for text in body["documents"]]
        ranked = [self._pooled("score", **pair) | {"index": index} for index, pair in enumerate(pairs)]
        return [
            self._through("OpenAiRerankResult", one) for one in sorted(ranked, key=lambda one: -one["score"])
        ]

    def _pooled(self, name, **inputs):
        """Compute the last token's normalised vector, or else logits, of which a single one is a bare number."""
        output = self._model(**inputs)
        if "logits" not in output:
            numbers = torch.nn.functional.normalize(output.last_hidden_state[0, -1], dim=0)
        elif getattr(self._model.config, "sbert_ce_default_activation_function", "").endswith("Sigmoid"):
            numbers = output.logits[0].sigmoid()
        else:
            numbers = output.logits[0]
        return {name: numbers.squeeze().tolist(), "meta_info": {"prompt_tokens": inputs["input_ids"].numel()}}


def _logprobs(side, tokens, rows, body):
    def listed(row, tokens):
        return [[None if row is None else max(float(row[token]), -1e30), token, None] for token in tokens]

    facts = {
        f"{side}_token_logprobs": [listed(row, [token])[0] for token, row in zip(tokens, rows, strict=True)]
    }
    if count := body.get("top_logprobs_num"):
        tops = [None if row is None else listed(row, row.topk(count).indices.tolist()) for row in rows]
        facts[f"{side}_top_logprobs"] = tops
    if wanted := body.get("token_ids_logprob"):
        facts[f"{side}_token_ids_logprobs"] = [listed(row, wanted) for row in rows]
    return facts
