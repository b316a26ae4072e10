"""Drive a run of a model's layers through the model's own forward pass, with paged attention."""

import dataclasses
from contextlib import ExitStack
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .adapters import Adapters
from .attention_interface import ATTENTION, attend
from .cache_sizes import CacheCosts
from .checkpoints.config import FULL, SLIDING, layer_kind
from .errors import ModelError, NotPageable, WorkerLacks, package_that_raised
from .families import bloom, gemma4, hybrids
from .hardware.transfers import upload
from .kernels.checking import Shapes
from .kernels.stage_kernels import Kernels
from .loading.layers import Absent, find_trunk, load_layers, replace
from .loading.rounding import round_to_fp8
from .loading.shapes import expected_uses
from .loading.swapping import swap_modules
from .logit_needs import LogitNeeds, SelectiveHead
from .splitting.tensor import WHOLE, Share
from .step import PAGE, StatePlaces, Step

PACKING_TRIALS = 4


class _EndOfStage(Exception):
    """Carry the activations out of the model's loop over its layers."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


class _TrunkOutput:
    """Hold what a family's head code expects of its trunk: the activations, by name or by index."""

    def __init__(self, last_hidden_state: Tensor) -> None:
        self.last_hidden_state = last_hidden_state

    def __getitem__(self, index: int) -> Tensor:
        return self.last_hidden_state

    def __getattr__(self, name: str) -> None:
        """Give None for the further outputs that a family passes on, such as its routers' logits."""


class _GivenHidden(nn.Module):
    """Stand in for the trunk, so that calling the model runs its head alone, with its scaling and capping."""

    def forward(self, *_: Any, inputs_embeds: Any, **__: Any) -> Any:
        return _TrunkOutput(last_hidden_state=inputs_embeds)


class Stage:
    """Hold one rank's share of a run of layers: their weights, in the kernels' form, and their KV cache.

    Only the first stage holds the embeddings, and only the last rank of the last stage holds the head.
    Call `prove` before anything else. It raises NotPageable for a model that cannot run this way.
    """

    def __init__(
        self,
        folder: Path,
        config: Any,
        layers: range,
        kernels: Kernels,
        trust_remote_code: bool = False,
        share: Share = WHOLE,
    ) -> None:
        text = config.get_text_config()
        self.layers = layers
        self.kernels = kernels
        self.share = share
        self.vocabulary: int = text.vocab_size
        self.first = layers.start == 0
        self.last = layers.stop == text.num_hidden_layers
        self.has_head = self.last and share.index == share.count - 1
        self._width = text.hidden_size
        self._embedding_width = getattr(text, "word_embed_proj_dim", self._width)
        self._reads_tokens = self.first or gemma4.embeds_for_each_layer(text)
        kinds = {layer: layer_kind(text, layer) for layer in layers}
        self._caching = {gemma4.key_owner(text, layer) for layer in layers if kinds[layer] in (FULL, SLIDING)}

        attention = "eager" if bloom.is_bloom(config) else ATTENTION
        self._model = load_layers(folder, config, layers, attention, trust_remote_code)
        name, modules = find_trunk(self._model)
        self._trunk = self._model.get_submodule(name)
        if not self.has_head:
            replace(self._model, self._model.get_output_embeddings(), Absent())
        if not self._reads_tokens:
            replace(self._model, self._model.get_input_embeddings(), Absent())
        if bloom.is_bloom(config):
            bloom.rewire(self._trunk, layers, attend)
        if kernels.precision.quantize == "fp8":
            round_to_fp8(modules)
        expected = frozenset(expected_uses(text, modules, layers, share))
        hybrids.swap_mixers(modules, kernels)
        self._attentions = swap_modules(self._model, modules, kernels, share)
        self.shapes = Shapes(self.vocabulary, expected.union(kernels.made))  # to check its kernels with
        self._head = self._model.get_output_embeddings()
        self._model.set_submodule(name, _GivenHidden())
        self.adapters = Adapters(modules, text, kernels, share)
        self.selective_head: SelectiveHead | None = None  # if `prove` finds that it may leave logits out

        # Activations enter at the layer itself: `inputs_embeds` would be scaled or given positions again.
        # The hook holds the list and not the stage, so that dropping a stage frees it at once.
        self._incoming: list[Tensor] = []
        incoming = self._incoming
        if not self.first:
            modules[layers.start].register_forward_pre_hook(lambda _, given: (incoming.pop(), *given[1:]))
        if not self.last:
            modules[layers.stop].register_forward_pre_hook(_end_stage)
        for layer in layers:
            if kinds[layer] == SLIDING:
                modules[layer].register_forward_pre_hook(_use_window_pages, with_kwargs=True)

    @property
    def cache_costs(self) -> CacheCosts:
        attentions = self.kernels.attentions
        return CacheCosts(
            page=sum(one.page_bytes for one in attentions if not one.heads.window),
            window_page=sum(one.page_bytes for one in attentions if one.heads.window),
            state=sum(one.state_bytes for one in self.kernels.recurrences),
            window=max((one.heads.window or 0 for one in attentions), default=0),
        )

    @property
    def logit_rows(self) -> int:
        """Return how many rows to ask `logits` for at a time."""
        return max(self.kernels.logit_bytes // (4 * self.vocabulary), 32)

    @torch.inference_mode()
    def forward(self, step: Step, hidden: Tensor | None, drawn: Tensor | None = None) -> Tensor:
        """Run a step. Returns [tokens, width] for the next stage or, from the last, [wanted, width] for `logits`.

        `hidden` is the previous stage's output or, for the first, the embeddings of any `step.image_tokens`. `drawn`
        is the tokens that the previous step sampled.
        """
        self.adapters.select(step)
        with ExitStack() as hooks:
            if self.first and step.image_tokens is not None and hidden is not None:
                hooks.enter_context(self._embedding_as(step.image_tokens, hidden))
                hidden = None
            output = self.kernels.run(self._forward, step, hidden, drawn)
        return output[: len(step.wanted)] if self.last else output

    def _embedding_as(self, tokens: np.ndarray, embeddings: Tensor) -> RemovableHandle:
        indices = upload(tokens.astype(np.int64), self.kernels.device.place)
        return self._trunk.get_input_embeddings().register_forward_hook(
            lambda _table, _ids, rows: rows.index_copy(1, indices, embeddings[None].to(rows.dtype))
        )

    def _forward(self, step: Any, hidden: Tensor | None) -> Tensor:
        device = self.kernels.device.place
        if hidden is not None:
            self._incoming[:] = [hidden[None]]
        if hidden is None or self._reads_tokens:
            inputs = {"input_ids": torch.as_tensor(step.token_ids, device=device).long()[None]}
        else:
            inputs = {"inputs_embeds": hidden.new_zeros(1, len(hidden), self._embedding_width)}
        positions = torch.as_tensor(step.positions, device=device).long()[None]
        try:
            output = self._trunk(
                **inputs,
                position_ids=positions,
                use_cache=False,
                step=step,
                attentions=self._attentions,
                kernels=self.kernels,
                share=self.share,
            )
        except _EndOfStage as end:
            return end.hidden[0]
        return output.last_hidden_state[0][torch.as_tensor(step.wanted, device=device)]

    @torch.inference_mode()
    def logits(self, hidden: Tensor, needs: LogitNeeds | None = None) -> Tensor:
        """Compute float32 [rows, vocabulary], valid until the next call. With `needs`, some may be left out."""
        if self.selective_head:
            self.selective_head.needs = needs
        return self._model(inputs_embeds=hidden[None], use_cache=False).logits[0].float()

    def prove(self, step_tokens: int) -> None:
        """Check that the model takes packed steps, and size the largest. Call it on the thread that runs steps."""
        with self.adapters.watching():
            hidden = self._check_packing()
        if isinstance(self._head, SelectiveHead) and self._may_select(self._head, hidden):
            self.selective_head = self._head

        def largest_step() -> None:
            chunks = ceil(step_tokens / PAGE)
            tokens = chunks * PAGE
            step = _trial_step([0] * tokens, [[0, PAGE]] * chunks)
            output = self.forward(step, None if self.first else self._noise(tokens))
            if self.has_head:
                logits = self.logits(output[: self.logit_rows])
                logits.clone().log_softmax(1)  # the memory that sampling with logprobs takes

        self.kernels.rehearse(largest_step)

    def _noise(self, tokens: int) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(tokens, self._width, generator=generator, dtype=torch.float32)
        return noise.to(self.kernels.device.place, self.kernels.dtype)

    def _may_select(self, head: SelectiveHead, hidden: Tensor) -> bool:
        """Say whether the model's code after the head keeps the logits in order, and the head finds their best."""
        raw: list[Tensor] = []
        with head.register_forward_hook(lambda _head, _given, logits: raw.append(logits[0].clone())):
            whole = self.logits(hidden).clone()
        if [one.shape for one in raw] != [whole.shape]:
            return False
        in_order = whole.gather(1, raw[0].argsort())
        if in_order.diff().min() < -1e-4:  # a soft cap's rounding may swap near neighbours
            return False
        head.needs = LogitNeeds.greedy(len(hidden))
        best = self.logits(hidden).argmax(1)
        head.needs = None
        return torch.equal(best, whole.argmax(1))

    def _check_packing(self) -> Tensor:
        """Check that a sequence gives in two steps what it gives in one, or else tokens mix outside our attention.

        Such mixing shows on any tokens, while a model may also make much of a last digit on some. Returns some of the
        stage's output.
        """
        precision = self.kernels.precision
        tolerance = 0.03 if self.kernels.dtype == torch.float32 else 0.15  # cuBLAS rounds by a batch's shape
        if precision.multiplies_fp8 or precision.fp8_kv_cache:
            # A last digit tips a rounding to FP8, and every later layer then rounds otherwise.
            tolerance = 0.25
        for turn in range(PACKING_TRIALS):
            in_one_step, in_two_steps = self._run_both_ways(turn)
            if self._attentions.keys() != self._caching:
                break
            if (in_one_step - in_two_steps).norm() <= tolerance * in_two_steps.norm():
                return in_one_step
        raise NotPageable("it mixes tokens outside transformers' attention interface")

    def _run_both_ways(self, turn: int) -> tuple[Tensor, Tensor]:
        """Return the output for the last three of six tokens, from one step and from the second of two."""
        hidden = self._noise(6 * (turn + 1))[-6:]
        tokens = [(turn * self.vocabulary // 7 + at) % self.vocabulary for at in range(6)]

        def run(begin: int, end: int) -> Tensor:
            step = _trial_step(tokens[begin:end], [[begin, end - begin]])
            return self.forward(step, None if self.first else hidden[begin:end].clone()).float()

        try:
            in_one_step = run(0, 6)[3:]
            run(0, 3)
            in_two_steps = run(3, 6)
        except (AttributeError, TypeError) as error:
            if package_that_raised(error) == "batchline":
                raise
            raise NotPageable(f"its layers do not take packed steps ({error})") from error
        if not (in_one_step.isfinite().all() and in_two_steps.isfinite().all()):
            if self.kernels.dtype == torch.float16:
                raise WorkerLacks("its numbers overflow in float16. Use --dtype bfloat16 or float32")
            raise ModelError("its layers give NaN or infinity, so its weights may be damaged")
        return in_one_step, in_two_steps


def _trial_step(token_ids: list[int], chunks: list[list[int]]) -> Step:
    """Make a step that all goes in the one page and the one state that a layer has until its cache is allocated."""
    step = Step.pack(token_ids, chunks, [0] * len(chunks), range(len(token_ids)))
    return dataclasses.replace(step, states=StatePlaces.in_one_place(step))


def _use_window_pages(_module: nn.Module, given: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    windowed = getattr(options.get("step"), "windowed", None)
    return given, options | {"step": windowed} if windowed else options


def _end_stage(_module: nn.Module, given: tuple[Tensor, ...]) -> None:
    raise _EndOfStage(given[0])
