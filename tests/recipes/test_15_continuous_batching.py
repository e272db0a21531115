"""Recipe 15: the schedulers on a model in plain Python, and then on the kernels."""

import json
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import kernel_cookbook as kc
from kernel_cookbook.bench import Mismatch, runner
from kernel_cookbook.cards import SIMULATED_CARDS, simulating
from kernel_cookbook.kernel import planning
from kernel_cookbook.loader import load_recipe
from kernel_cookbook.memory import guarded
from kernel_cookbook.models import PRECISIONS, Sampling, gpt2, llama, serving_studies, trials
from kernel_cookbook.models.checkpoint import HubUnreachable
from kernel_cookbook.models.requests import Report, Request
from kernel_cookbook.models.serving_workload import random_requests, transformers_batches

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import torch
from models.tiny import TINY, save, transformers_model, write_checkpoint

pytestmark = [pytest.mark.recipe("15"), pytest.mark.filterwarnings("error:stopped after")]
recipe = load_recipe("15")
PAGE = recipe.PAGE_SIZE
SCHEDULERS = [rung.run for rung in recipe.RUNGS]
LLAMA = llama.Config(width=48, heads=4, kv_heads=2, head_size=16, layers=2, hidden=80, vocabulary=203, context=40)


def run(*arguments):
    return runner.run(recipe.RECIPE, Path(recipe.__file__), recipe.__doc__, list(map(str, arguments)))


# ---- The schedulers and the plan, with no kernels


def next_token(history, seed):
    return hash((*history, seed)) % 23


def alone(request, end_tokens=()):
    ids = list(request.prompt)
    for _ in range(request.max_tokens):
        if (token := next_token(ids, request.sampling.seed)) in end_tokens:
            break
        ids.append(token)
    return ids[len(request.prompt) :]


class PlainWorker:
    """Follows a plan as the kernels do. A slot holds all the ids up to its own, as a key depends on them all."""

    def __init__(self):
        self.slots, self.drawn, self.steps = {}, [], []

    def launch(self, step):
        plan = recipe.lay_out(step)
        seats = len(plan.seed)
        self.steps.append((np.count_nonzero(plan.lengths[:seats]), len(step.tiles)))
        used = plan.slots[plan.slots >= 0]
        assert len(set(used)) == len(used)

        def history(group, length):
            """What the slots before `length` hold, which must all belong to one text."""
            held = [self.slots[plan.table[group, j // PAGE] * PAGE + j % PAGE] for j in range(length)]
            assert all(held[j] == held[-1][: j + 1] for j in range(length))
            return held[-1] if held else ()

        for row in [*range(seats, len(plan.ids)), *range(seats)]:
            if plan.slots[row] >= 0:
                group, from_end = (row, 0) if row < seats else divmod(row - seats, PAGE)
                if row >= seats:
                    group, from_end = seats + group, PAGE - 1 - from_end
                assert plan.positions[row] == plan.lengths[group] - 1 - from_end
                token = plan.ids[row] if plan.ids[row] >= 0 else self.drawn[~plan.ids[row]]
                self.slots[plan.slots[row]] = (*history(group, plan.positions[row]), int(token))
        self.drawn = [next_token(history(row, plan.lengths[row]), plan.seed[row]) for row in range(seats)]
        return self.drawn.copy


@st.composite
def request_lists(draw):
    """Prompts are made of a few pages, so that many begin alike."""
    pages = st.lists(st.sampled_from([[1] * PAGE, [2] * PAGE]), max_size=3)
    tails, counts = st.sampled_from([1, 2, PAGE - 1, PAGE]), st.sampled_from([0, 1, 2, 5, 18, 35])
    parts = draw(st.lists(st.tuples(pages, tails, counts, st.integers(0, 3)), max_size=7))
    return [Request([i for page in p for i in page] + [1] * t, n, Sampling(seed=s)) for p, t, n, s in parts]


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@hypothesis.settings(max_examples=25)
@hypothesis.given(
    requests=request_lists(),
    limit=st.sampled_from([5, 2, 1]),
    spare=st.sampled_from([2, 0, 5, 40]),
    tiles=st.sampled_from([128, 1, 2]),
    end_tokens=st.sampled_from([(), (3,), (3, 4, 5, 6)]),
)
def test_nothing_is_lost(scheduler, requests, limit, spare, tiles, end_tokens):
    pages, worker = max([1, *map(recipe.pages_for, requests)]) + spare, PlainWorker()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recipe, "MAX_TILES", tiles)
        run = scheduler(requests, limit, pages)
        report = run.serve(worker.launch, end_tokens)
    assert report.tokens == [alone(request, end_tokens) for request in requests]
    assert sorted(run.allocator.free_list) == list(range(pages)) and report.pages_lost == 0
    assert not any(run.allocator.references) and not run.allocator.tables and not getattr(run, "page_of", None)
    assert all(d + t > 0 and d <= limit and t <= tiles for d, t in worker.steps)


@pytest.mark.parametrize("scheduler", SCHEDULERS[1:])
def test_an_end_token_may_arrive_at_any_moment_of_a_preemption(scheduler):
    requests = [Request([seed] * 14, 30, Sampling(seed=seed)) for seed in range(3)]
    preemptions = 0
    for end in range(23):
        report = scheduler(requests, 3, 5).serve(PlainWorker().launch, (end,))
        assert report.tokens == [alone(request, (end,)) for request in requests] and report.pages_lost == 0
        preemptions += report.preemptions
    assert preemptions


def test_the_steps_that_the_recipe_draws():
    requests = [Request([1], count) for count in (8, 2, 3, 2, 5, 3)]
    workers = [PlainWorker() for _ in SCHEDULERS]
    steps = [scheduler(requests, 3, 9).serve(w.launch).steps for scheduler, w in zip(SCHEDULERS, workers)]
    assert steps == [23, 13, 13, 8, 8]
    assert [sum(rows for rows, _ in worker.steps) for worker in workers] == [23, 39, 23, 23, 23]


def test_a_common_prefix_is_prefilled_and_stored_once():
    requests = [Request([7] * (2 * PAGE) + [i, i], 4) for i in range(5)]
    apart, shared = (scheduler(requests, 5, 11).serve(PlainWorker().launch) for scheduler in SCHEDULERS[3:])
    assert (apart.prefilled, shared.prefilled) == (5 * 33, 32 + 5)
    assert (apart.steps, shared.steps) == (8, 4) and apart.tokens == shared.tokens


def test_utilisation_counts_the_slots_that_hold_a_token():
    report = recipe.Continuous([Request([1] * 15, 3)], 1, 2).serve(PlainWorker().launch)
    assert (report.slots_filled, report.slots_taken) == (15 + 16 + 17, 16 + 16 + 32)
    assert 0 < report.first_token_seconds[0] < report.seconds


def test_the_host_reads_a_step_only_once_the_next_is_queued():
    events = []

    def launch(step):
        events.append("queue")
        return lambda: events.append("read") or [0]

    recipe.Continuous([Request([1], 3)], 1, 1).serve(launch)
    assert events == ["queue", "queue", "read", "queue", "read", "read"]


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_a_request_larger_than_the_pool_is_refused_before_any_work(scheduler):
    assert scheduler([Request([1] * 40, 9)], 2, 3).serve(PlainWorker().launch).steps == 9
    with pytest.raises(ValueError, match="needs 4 pages of 16 tokens, and the pool has 3"):
        scheduler([Request([1], 1), Request([1] * 40, 10)], 2, 3)
    with pytest.raises(ValueError, match="limit"):
        scheduler([], 0, 3)


def test_sizes_are_rounded_up_to_few_shapes():
    sizes = np.arange(1, 129)
    rounded = np.array([recipe.round_up(int(n)) for n in sizes])
    assert (sizes <= rounded).all() and (2 * rounded < 3 * sizes + 1).all() and len(set(rounded)) == 14


# ---- On the kernels


def serve(scheduler, packed, requests, limit, pages, forward, precision="fp32"):
    """Holds every decode row's logits to forward(ids). The pool and all temporaries start out full of NaN."""
    run, logits, drawn_from = scheduler(requests, limit, pages), [], {}
    with guarded() as guards:
        worker = recipe.Worker(packed, limit, pages)
        family, worker._graphs = worker.family, None
        worker.family = family._replace(forward=lambda *a: logits.append(family.forward(*a)) or logits[-1])

        def launch(step):
            wait = worker.launch(step)
            for job, row in zip(step.decodes, logits[-1]):
                drawn_from.setdefault(job, []).append(row.cpu())
            return wait

        report = run.serve(launch)
    assert guards.intact() and report.pages_lost == 0
    for job, (prompt, count, _), tokens in zip(run.jobs, requests, report.tokens):
        rows, expected = torch.stack(drawn_from[job]), forward(prompt + tokens[:-1])[len(prompt) - 1 :].cpu()
        trials.compare_logits(rows, expected, precision)
        assert len(tokens) == count and tokens == (expected if precision == "fp32" else rows).argmax(1).tolist()
    return report


def serve_gpt2(scheduler, config, device, *arguments):
    weights = gpt2.random_weights(config)
    return serve(
        scheduler, load_recipe("08").pack(weights, "fp32", device), *arguments, partial(gpt2.forward, weights)
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny"), eos_token_id=None)


def test_prompts_around_the_edge_of_a_page_each_twice(device):
    ids = torch.randint(257, (17,)).tolist()
    requests = [Request(ids[:length], 18 - length) for length in (15, 16, 17) * 2]
    assert serve_gpt2(recipe.SharedPrefixes, TINY, device, requests, 6, 14).prefilled == 2 * (14 + 15) + 16


def test_three_pages_for_two_sequences_that_need_three_each(device):
    requests = [Request(torch.randint(257, (16,)).tolist(), 18) for _ in range(2)]
    assert serve_gpt2(recipe.Continuous, replace(TINY, layers=1), device, requests, 2, 3).preemptions == 1


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("number", "family", "config"), [("08", gpt2, TINY), ("14", llama, LLAMA)], ids=["gpt2", "llama"]
)
def test_both_families_in_every_precision(device, number, family, config, precision):
    decoder = load_recipe(number)
    weights = family.random_weights(replace(config, layers=2 if precision == "fp32" else 1))
    packed = decoder.pack(weights, precision, device)
    forward = partial(family.forward, weights) if precision == "fp32" else decoder.Engine(packed).logits
    requests = [Request(torch.randint(203, (length,)).tolist(), count) for length, count in ((19, 1), (1, 2))]
    serve(recipe.Continuous, packed, requests, 2, 4, forward, precision)


def test_a_list_gives_what_each_prompt_gives_alone(folder, device):
    """With a seed from torch's generator for each, from an empty prompt, and at the context limit."""
    model = kc.from_pretrained(folder, "fp32", device=device)
    prompts, settings = [[], [5] * 39, [6] * 40, [1, 2]], {"max_tokens": 2, "temperature": 3.0, "top_p": 0.95}
    with pytest.warns(UserWarning) as together:
        torch.manual_seed(1)
        texts = model.generate_ids(prompts, **settings)
    with pytest.warns(UserWarning) as apart:
        torch.manual_seed(1)
        assert texts == [model.generate_ids(prompt, **settings) for prompt in prompts]
    assert [str(w.message) for w in together] == [str(w.message) for w in apart] and len(apart) == 2
    assert {w.filename for w in together} == {__file__}
    assert model._serve.worker is not None
    assert model.generate(["a", "b"], max_tokens=0) == ["", ""]


def test_a_llama_checkpoint_answers_lists_too(tmp_path, device):
    weights, prompts = llama.random_weights(LLAMA), [[1, 2, 3], [4]]
    (tmp_path / "config.json").write_text(json.dumps(llama.config_json(LLAMA)))
    save(llama.state_dict(weights), tmp_path / "model.safetensors")
    model = kc.from_pretrained(tmp_path, "fp32", device=device)
    expected = [[int(llama.forward(weights, prompt)[-1].argmax())] for prompt in prompts]
    assert model.generate_ids(prompts, max_tokens=1, temperature=0) == expected and model._serve.worker


def test_an_end_token_stops_only_its_own_prompt(tmp_path, device):
    weights, prompts = gpt2.random_weights(TINY), [[1, 2], [3]]
    first, other = (int(gpt2.forward(weights, prompt)[-1].argmax()) for prompt in prompts)
    model = kc.from_pretrained(write_checkpoint(tmp_path, eos_token_id=first), "fp32", device=device)
    second = int(gpt2.forward(weights, [3, other])[-1].argmax())
    assert model.generate_ids(prompts, max_tokens=2, temperature=0) == [[], [other, second]]


def test_the_pool_is_kept_until_it_is_too_small(monkeypatch):
    monkeypatch.setattr(recipe.Worker, "launch", lambda self, step: lambda: [0] * len(step.decodes))
    server = recipe.Server(load_recipe("08").pack(gpt2.random_weights(TINY), "fp32", torch.device("cpu")))
    workers = []
    for count in (5, 2, 70, 700):
        assert server([Request([1] * 30, 2)] * count) == [[0, 0]] * count
        workers.append(server.worker)
    assert workers[0] is workers[1] is not workers[2] is workers[3]


@pytest.mark.parametrize("arch", SIMULATED_CARDS)
def test_its_kernels_compile_for_every_card(arch):
    with simulating(arch), planning() as launches:
        packed = load_recipe("08").pack(gpt2.random_weights(TINY), "fp16", torch.device("cpu"))
        recipe.Continuous([Request([1, 2], 1)], 1, 1).serve(recipe.Worker(packed, 1, 1).launch)
    ours = [launch for launch in launches if recipe.__file__ in launch.variant.source]
    assert [launch.compile().spilled_bytes for launch in ours] == [0, 0]


# ---- On a GPU


@pytest.mark.gpu
def test_graphs_follow_new_requests_settings_and_streams(tmp_path):
    model = kc.from_pretrained(write_checkpoint(tmp_path, replace(TINY, context=100)), "fp32")
    for turn, count in enumerate((3, 90, 7, 90)):
        prompts = [torch.randint(256, (1 + 7 * i % 70,)).tolist() for i in range(count)]
        settings = {"max_tokens": 20, "temperature": turn / 2, "top_k": 9 * (turn % 2), "seed": turn}
        with torch.cuda.stream(torch.cuda.Stream()), torch.inference_mode(turn % 2 == 0):
            answers = model.generate_ids(prompts, **settings)
        assert answers == [model.generate_ids(prompt, **settings) for prompt in prompts]


@pytest.mark.gpu
def test_queueing_a_step_never_waits_for_the_gpu():
    packed = load_recipe("08").pack(gpt2.random_weights(TINY), "fp16", torch.device("cuda"))
    worker, step = recipe.Worker(packed, 2, 4), recipe.Continuous([Request([1, 2], 2)], 2, 4).next_step()
    expected = worker.launch(step)()[0]
    torch.cuda._sleep(10**9)
    wait = worker.launch(step)
    assert not torch.cuda.current_stream().query()
    assert wait()[0] == expected


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_real_model_in_fp32_writes_the_same_text_in_a_crowded_pool(name):
    try:
        model = kc.from_pretrained(name, "fp32")
    except HubUnreachable as error:
        pytest.skip(str(error))
    text = model.tokenizer.encode(Path(gpt2.__file__).with_name("prose.txt").read_text("utf-8"))
    prompts = [text[:40] + text[50 * i : 57 * i + 1] for i in range(12)]
    expected = [model.generate_ids(prompt, max_tokens=48, temperature=0) for prompt in prompts]
    assert model.generate_ids(prompts, max_tokens=48, temperature=0) == expected
    worker = recipe.Worker(model._engine.model, 8, 20)
    scheduler = recipe.SharedPrefixes([Request(prompt, 48) for prompt in prompts], 8, 20)
    report = scheduler.serve(worker.launch, model._end_tokens)
    assert report.tokens == expected and report.preemptions


# ---- The studies, and the command line


def test_the_peer_answers_each_request_as_if_alone(folder):
    requests = [Request([5, 9, 200], 2), Request([7], 4), Request([1, 2], 1)]
    report = transformers_batches(transformers_model(folder), requests, 2)
    serving_studies.verify(report, requests, gpt2.random_weights(TINY), 0.0)
    assert report.steps == 4 + 1


def test_wrong_answers_and_lost_pages_are_caught():
    weights, requests = gpt2.random_weights(TINY), [Request([1], 1)]
    best = int(gpt2.forward(weights, [1]).argmax())
    serving_studies.verify(Report([[best]]), requests, weights, 0.0)
    for report in (Report([[best ^ 1]]), Report([[]]), Report([[best]], pages_lost=1)):
        with pytest.raises(Mismatch):
            serving_studies.verify(report, requests, weights, 0.0)


def test_the_workload_is_the_same_but_for_its_prefix():
    plain, alike = random_requests(50, 1000), random_requests(50, 1000, prefix=32)
    assert [(len(r.prompt) + 32, r.max_tokens) for r in plain] == [(len(r.prompt), r.max_tokens) for r in alike]
    assert len({tuple(r.prompt[:32]) for r in alike}) == 1 and len({tuple(r.prompt[:16]) for r in plain}) == 50


def test_the_check_passes_and_fails_a_key_that_ignores_what_came_before(device, tmp_path, monkeypatch):
    flags = ["--check", "--rung", "prefixes", *["--simulate"] * (device.type == "cpu")]
    assert run(*flags, "--json", tmp_path / "out.json") == 0
    assert re.findall(r'"status": "(\w+)"', json.dumps(json.loads((tmp_path / "out.json").read_text()))) == ["ok"]
    key = recipe.SharedPrefixes._key
    monkeypatch.setattr(recipe.SharedPrefixes, "_key", staticmethod(lambda *arguments: key(*arguments)[1:]))
    assert run(*flags) == 1


def test_emit_cuda(tmp_path):
    assert run("--simulate", "--emit-cuda", tmp_path) == 0
    assert {"feed_back", "embed_rows"} <= {path.name.split(".")[2] for path in tmp_path.glob("*.cu")}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shape", "N=4"], "choose sizes from requests, limit, pages"),
        (["--shape", "limit=0"], "positive integer"),
        (["--shape", "pages=3"], "the pool has 3"),
        (["--rung", "fast"], "choose from alone, static, shrinking, continuous, prefixes"),
    ],
)
def test_bad_flags(capsys, arguments, message):
    assert run(*arguments) == 2
    assert message in capsys.readouterr().err
