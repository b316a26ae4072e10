"""The whole GPU path, against transformers."""

import itertools
import re
import subprocess
import sys
import threading
import traceback
from contextlib import contextmanager, nullcontext
from itertools import pairwise

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from batchline.engine.loading.model_manager import ModelManager
from batchline.engine.options import EngineOptions, Model
from batchline.engine.pipeline.ring import Ring
from batchline.engine.pipeline.stage_runner import StageRunner
from batchline.engine.prompts.input_processor import InputProcessor
from batchline.engine.requests import IMAGE_MARK
from batchline.engine.runners.general import GeneralRunner
from batchline.engine.runners.paged import PagedRunner
from batchline.engine.scheduling.scheduler import Scheduler
from batchline.models.cache_sizes import CacheSizes
from batchline.models.checkpoints.config import load_config
from batchline.models.kernels.backends import BACKENDS, open_kernels
from batchline.models.operations import Operation
from batchline.models.precision import Precision
from batchline.models.stage import Stage
from batchline.models.step import PAGE, Step
from tests.support.ranks import PAGED_PATH
from tests.support.reference import (
    assert_all_greedy,
    long_unless,
    reference_logprobs,
    reference_model,
    tokens_of,
    varied_requests,
)
from tests.support.requests import changed, request_of
from tests.support.tiny import PAGED

GPU = torch.cuda.is_available()
NARROW_TYPES = [{"dtype": "float16"}, long_unless(GPU, {"quantize": "int8"})]
NARROW_FAMILIES = ["llama3-rope"]
if GPU:
    NARROW_TYPES.append({"dtype": "bfloat16"})
    NARROW_FAMILIES += ["gpt2", "gemma2", "qwen3.5", "granite4"]
WAITING_OPERATIONS = ("item", "is_nonzero", "_local_scalar_dense", "nonzero", "masked_select", "equal")

_request_ids = itertools.count(1)


def families(*names):
    """The interpreter takes milliseconds for each token of each layer, so under it most are long cases."""
    return [long_unless(GPU or name == "llama", name) for name in names]


def some_requests(**settings):
    if GPU:
        return varied_requests(**settings)
    return varied_requests(4, longest=36, **{"max_tokens": 3} | settings)


def short_requests(**settings):
    """For a test that is not about long prompts or shared pages."""
    if GPU:
        return varied_requests(**settings)
    return varied_requests(4, longest=8, **{"max_tokens": 3} | settings)[1:3]


@pytest.fixture
def small(tiny):
    def small(family="llama"):
        # These settings fix its layers.
        if GPU or {"layer_types", "hybrid_override_pattern"} & PAGED[family][1].keys():
            return tiny(family)
        return tiny(family, num_hidden_layers=1 if family in NARROW_FAMILIES else 2)

    return small


@pytest.fixture
def only_attention(monkeypatch):
    """Leave the norm and the MLP plain under the interpreter, which would take milliseconds for each token's."""
    for operation in () if GPU else (Operation.NORM, Operation.MLP_BLOCK):
        plain = f"plain {operation}"
        monkeypatch.setitem(BACKENDS, operation, {plain: BACKENDS[operation][plain]})


@pytest.fixture
def smallest(tiny, only_attention):
    """For a test that is about the steps, not the layers. The interpreter's time goes by layers times KV heads."""
    return tiny() if GPU else tiny("llama", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)


@pytest.fixture(scope="module")
def start(device):
    events = []
    manager = ModelManager(StageRunner(Ring(device)), events.append)

    def start(folder, runner=PagedRunner, **options):
        """The model's engine, which must have got this runner."""
        # The interpreter would spend most of its time on a graph's padding.
        usual = {"device": "cuda", "dtype": "float32", "kv_cache": 8 << 20, "graphs": GPU}
        options = EngineOptions(**usual | options)
        manager.drop("tiny")
        engine = manager.open(Model("tiny", "tiny", str(folder), options))
        assert isinstance(engine.runner, runner)
        assert not events[-1].kernel_faults  # or a wrong kernel would pass, on the plain one's results
        return engine

    return start


@contextmanager
def replaying():
    """Gives the steps that run in here, and fails unless there are some and a graph replayed every one."""
    from batchline.models.kernels.cuda.graphs import Graphs

    steps, replayed = [], []
    forward, run_graph = Stage.forward, Graphs.run

    def watched(graphs, layers, step, *given):
        output = run_graph(graphs, layers, step, *given)
        if output is not None:  # without a card, a graph is its static buffers
            replayed.append(step)
        return output

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Stage, "forward", lambda own, step, *rest: steps.append(step) or forward(own, step, *rest)
        )
        if GPU:
            replay = torch.cuda.CUDAGraph.replay
            patch.setattr(
                torch.cuda.CUDAGraph, "replay", lambda graph: replayed.append(graph) or replay(graph)
            )
        else:
            patch.setattr(Graphs, "run", watched)
        yield steps
    assert len(replayed) == len(steps) > 0, f"graphs replayed {len(replayed)} of {len(steps)} steps"


def run(engine, requests):
    return engine.run([changed(request, id=next(_request_ids)) for request in requests])


def compare(engine, folder, requests, **tolerance):
    assert_all_greedy(folder, requests, run(engine, requests), **tolerance)


def token_bytes(folder):
    """Of one token's keys and values, in float32."""
    config = reference_model(folder).config
    return config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim * 4


@pytest.mark.parametrize("family", families(*PAGED))
def test_tokens_equal_transformers(start, small, family):
    general = family == "gpt-j" and not transformers.GPTJForCausalLM._can_set_attn_implementation()
    engine = start(small(family), GeneralRunner if general else PagedRunner, max_batch_tokens=37)
    compare(engine, small(family), some_requests())


def test_every_step_replays_a_graph_and_they_change_nothing(start, smallest):
    requests = short_requests(temperature=1.0, top_p=0.9, logprobs=None)
    engine = start(smallest, graphs=True)
    with replaying():
        replayed = tokens_of(run(engine, requests))
    engine = start(smallest, graphs=False)
    with pytest.raises(AssertionError, match="replayed 0 of"), replaying():
        launched = tokens_of(run(engine, requests))
    assert replayed == launched


def test_graphs_take_chunks_of_prompts_and_copies_of_shared_pages(start, smallest):
    engine = start(smallest, graphs=True, max_batch_tokens=37 if GPU else 24)
    prompts = [list(range(2, 36)), [*range(2, 22), 99]]  # which part in the middle of their second page
    requests = [request_of(prompts=[one], max_tokens=2, logprobs=0, ignore_eos=True) for one in prompts]
    with replaying() as steps:
        compare(engine, smallest, requests + (varied_requests() if GPU else []))
    chunks = [(step.positions[first], end - first) for step in steps for first, end in pairwise(step.starts)]
    assert any(position and tokens > 1 for position, tokens in chunks)
    assert any(len(step.copies) for step in steps)


@pytest.mark.long
def test_graphs_take_a_hybrids_states_and_never_wait_for_the_device(start, tiny):
    halved = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "num_key_value_heads": 1}
    folder = tiny(
        "qwen3.5", num_hidden_layers=2, layer_types=("linear_attention", "full_attention"), **halved
    )
    engine = start(folder, graphs=True)
    requests = [
        request_of(prompts=[[*range(5, 22), own]], max_tokens=2, logprobs=0, ignore_eos=True)
        for own in (7, 8)
    ]
    with replaying() as steps:
        results = run(engine, requests)
    assert_all_greedy(folder, requests, results)
    assert ([result["cached_tokens"] for result in results], len(steps)) == ([0, PAGE], 3)
    with Waits() as waits:
        run(engine, requests[:1])
    assert waits.seen and not waits.found


@pytest.mark.parametrize("graphs", [True, long_unless(GPU, False)])
def test_a_window_frees_its_old_pages(start, tiny, only_attention, graphs):
    folder = tiny("mistral", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    held = 16 * PAGE  # a smaller pool could not hold a window, a chunk and the longest label
    engine = start(folder, graphs=graphs, kv_cache=held * token_bytes(folder), max_batch_tokens=64)
    request = request_of(prompts=[list(range(2, held + 20))], max_tokens=3, logprobs=0, ignore_eos=True)
    with replaying() if graphs else nullcontext([]) as steps:
        compare(engine, folder, [request])
    assert all(step.windowed for step in steps)
    assert engine.runner.sizes.window_pages


@pytest.mark.parametrize("kind", [long_unless(GPU, "idefics3")])
def test_images(start, tmp_path, kind):
    images = pytest.importorskip("tests.support.images", reason="Pillow is not installed")
    folder = images.make_seeing(tmp_path, kind)
    content = images.saved(images.noise(1, 16, 8))
    message = {"role": "user", "content": f"{IMAGE_MARK}Why?"}
    request = request_of(
        messages=[message], images=[images.data_url(content)], max_tokens=5, logprobs=0, ignore_eos=True
    )
    images.assert_as_transformers(folder, [[content, "Why?"]], run(start(folder, graphs=True), [request]))


@pytest.mark.parametrize("options", NARROW_TYPES, ids=str)
@pytest.mark.parametrize("family", NARROW_FAMILIES)
def test_narrow_types_stay_near_transformers(start, small, family, options):
    tolerance = 0.05 if options.get("dtype") == "float16" else 0.4
    compare(start(small(family), **options), small(family), short_requests(), tolerance=tolerance)


def test_steps_planned_ahead_honour_penalties_stops_and_echo(start, smallest):
    prompt = [5, 50, 9]
    settings = {"max_new_tokens": 8, "do_sample": False, "repetition_penalty": 3.0, "eos_token_id": None}
    expected = reference_model(smallest).generate(torch.tensor([prompt]), **settings)[0, 3:].tolist()
    row = request_of(prompts=[prompt], max_tokens=8, repetition_penalty=3.0, ignore_eos=True)
    counted = changed(
        row, repetition_penalty=1.0, frequency_penalty=50.0, logit_bias={"7": 100.0, "8": 80.0}, max_tokens=4
    )
    scored = request_of(prompts=[prompt], max_tokens=1, echo=True, logprobs=0)
    *results, echo = run(start(smallest), [row, changed(row, stop_token_ids=[expected[2]]), counted, scored])
    assert tokens_of(results) == [[expected], [expected[: expected.index(expected[2]) + 1]], [[7, 8, 7, 8]]]
    logprobs = reference_logprobs(smallest, prompt)[[0, 1], prompt[1:]].tolist()
    assert [token["logprob"] for token in echo["choices"][0]["tokens"][1:3]] == pytest.approx(
        logprobs, abs=1e-3
    )


def test_rows_wait_and_restart_in_a_small_cache(start, smallest, monkeypatch):
    monkeypatch.setattr("batchline.engine.scheduling.plans.RESERVED_TOKENS", 0)
    preempted = []
    preempt = Scheduler._preempt

    def watched(scheduler, sequence):
        preempted.append(sequence)
        preempt(scheduler, sequence)

    monkeypatch.setattr(Scheduler, "_preempt", watched)
    requests = [
        request_of(prompts=[[first] * 14], max_tokens=6, logprobs=0, ignore_eos=True) for first in (5, 6, 7)
    ]
    compare(start(smallest, kv_cache=3 * PAGE * token_bytes(smallest)), smallest, requests)
    assert preempted


def test_cache_takes_the_memory_that_is_free(start, smallest):
    engine = start(smallest, kv_cache=None)
    compare(engine, smallest, short_requests()[-2:])
    held = engine.runner.capacity * token_bytes(smallest)
    assert 0.5 < held / (torch.cuda.mem_get_info()[1] if GPU else 32 << 20) <= 1
    start(smallest)  # which leaves the card to the other tests' ranks


@pytest.mark.parametrize("layers", [long_unless(GPU, range(1)), range(1, 2)], ids=["first", "last"])
def test_padded_step_in_static_buffers_equals_the_ordinary_step(device, tiny, layers):
    folder = tiny("llama", num_hidden_layers=2, num_key_value_heads=2 if GPU else 1)
    outputs = []
    # Seven decodes and then five share a bucket. Page 0 holds real keys, which padding must leave alone.
    steps = [
        Step.pack(list(range(10, 10 + n)), [[at, 1]] * n, list(range(n)), list(range(n)))
        for at, n in enumerate((7, 5, 5))
    ]
    for graphs in (True, False):
        kernels = open_kernels(device, Precision(), graphs=graphs)
        stage = Stage(folder, load_config(folder, False), layers, kernels)
        stage.prove(16)
        kernels.allocate(CacheSizes(pages=8))
        noise = torch.randn(3, 7, 48, generator=torch.Generator().manual_seed(0)).to(device.place)
        given = [
            None if stage.first else own[: len(step.slots)] for own, step in zip(noise, steps, strict=True)
        ]
        outputs.append(torch.cat([stage.forward(*pair) for pair in zip(steps, given, strict=True)]).cpu())
        assert not graphs or [bucket.tokens for bucket in kernels.graphs.buckets] == [8]
        kernels.vacate()
    assert outputs[0].shape == (17, 48)
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)


class Waits(TorchDispatchMode):
    """Notes each operation that would have to wait for a GPU, and so could not be in a graph either."""

    def __init__(self):
        super().__init__()
        self.found = []
        self.seen = 0

    def __torch_dispatch__(self, operation, _types, arguments=(), options=None):
        self.seen += 1
        name = operation.overloadpacket.__name__
        masked = name.startswith("index") and any(
            getattr(one, "dtype", None) == torch.bool for one in tree_leaves(arguments[1])
        )
        if masked or name in WAITING_OPERATIONS:
            self.found.append(traceback.format_stack()[-4:])
        return operation(*arguments, **options or {})


@pytest.mark.parametrize("family", families("llama", "gpt2"))
def test_no_step_waits_for_the_device(start, small, family):
    engine = start(small(family))
    requests = [
        request_of(
            prompts=[[5, 6, 7]], max_tokens=3, temperature=1.0, echo=True, logprobs=1, logit_bias={"9": 1.0}
        )
    ]
    run(engine, requests)  # making a graph does wait
    if GPU:
        torch.cuda.set_sync_debug_mode("error")
    try:
        with Waits() as waits:
            run(engine, requests)
    finally:
        if GPU:
            torch.cuda.set_sync_debug_mode("default")
    assert waits.seen
    assert not waits.found


def test_next_step_is_queued_before_this_ones_tokens_are_read(start, smallest, monkeypatch):
    engine = start(smallest)
    order = []

    def watch(owner, name):
        original = getattr(owner, name)

        def watched(*arguments):
            order.append(name)
            return original(*arguments)

        monkeypatch.setattr(owner, name, watched)

    watch(Stage, "forward")
    watch(Ring, "receive")
    run(engine, [request_of(prompts=[[5]], max_tokens=3, ignore_eos=True)])
    assert order == ["forward", "forward", "receive", "forward", "receive", "receive"]


def test_general_path(start, tiny):
    compare(start(tiny("falcon"), GeneralRunner), tiny("falcon"), short_requests())


def test_two_ranks(ranks, tiny):
    folder = (
        tiny() if GPU else tiny("llama", num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=1)
    )
    requests = short_requests()
    pipeline = ranks(2, device="cuda", kv_cache=8 << 20, dtype="float32", graphs=GPU)
    assert_all_greedy(folder, requests, pipeline.run(folder, requests, max_batch_tokens=20 if GPU else 4))
    assert (pipeline.device, pipeline.path, len(pipeline.layers)) == ("cuda", PAGED_PATH, 2)


@pytest.mark.long
def test_ranks_that_share_a_stage_plan_ahead(ranks, tiny):
    folder = tiny() if GPU else tiny("llama", num_hidden_layers=1, num_attention_heads=2)
    requests = short_requests()
    group = ranks(1, tensor=2, device="cuda", kv_cache=8 << 20, dtype="float32")
    assert_all_greedy(folder, requests, group.run(folder, requests))


def test_plain_kernels_on_the_card(device, tiny):
    manager = ModelManager(StageRunner(Ring(device.with_plain(Operation))))
    options = EngineOptions("cuda", "float32", kv_cache=8 << 20, max_batch_tokens=37)
    engine = manager.open(Model("tiny", "tiny", str(tiny("gemma2")), options))
    assert isinstance(engine.runner, PagedRunner)
    compare(engine, tiny("gemma2"), varied_requests(40))  # enough to be tokenised on the other thread
    manager.drop("tiny")


def test_rows_are_tokenised_beside_the_steps_and_may_be_aborted_meanwhile(start, smallest, monkeypatch):
    engine = start(smallest)
    threads = set()
    prepare = InputProcessor.prepare
    monkeypatch.setattr(
        InputProcessor, "prepare", lambda *given: threads.add(threading.current_thread()) or prepare(*given)
    )
    engine.add([request_of(id=id, prompts=["a"], max_tokens=1) for id in range(200)])
    engine.abort(range(1, 200))
    results = []
    while engine.busy:
        results += engine.step()
    assert [result["id"] for result in results] == [0]
    assert threads and threading.current_thread() not in threads


def test_a_host_that_is_short_of_memory_pins_nothing(start, smallest, monkeypatch):
    monkeypatch.setattr("batchline.models.kernels.cuda.weights.free_memory", lambda: 0)
    monkeypatch.setattr("batchline.models.kernels.cuda.weights._pinned", None)
    compare(start(smallest), smallest, short_requests()[:1])


@pytest.mark.long
def test_benchmark_writes_its_report(tmp_path):
    arguments = ["--models", "toy", "--rows", "2", "--report", tmp_path / "r"]
    subprocess.run([sys.executable, "-m", "benchmarks.gpu_peers", *arguments], check=True)
    report = (tmp_path / "r").read_text()
    assert len(re.findall(r"^\| (generate|continuous).* s \| [\d.]+x", report, re.MULTILINE)) == 2


@pytest.mark.long
@pytest.mark.skipif(GPU, reason="on a card it takes ten minutes")
def test_the_benchmark_of_whole_jobs_reports_each_part():
    parts = ["shared-prefix", "fp8-short", "fp8-labels"]
    command = [sys.executable, "-m", "benchmarks.gpu", "--only", *parts]
    said = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert re.findall(r"^([\w-]+): [\d,]+ \w+ tokens a second", said, re.MULTILINE) == parts
