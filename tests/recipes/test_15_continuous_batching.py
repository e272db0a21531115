"""Recipe 15: the schedulers on a model in plain Python, and then on the kernels."""

import json
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import kernel_cookbook as kc
from kernel_cookbook import book
from kernel_cookbook.bench import Mismatch, runner
from kernel_cookbook.kernel import planning
from kernel_cookbook.memory import guarded
from kernel_cookbook.models import PRECISIONS, Decoder, PagedCache, Sampling, SequenceEngine
from kernel_cookbook.models.answer import Answer, Request
from kernel_cookbook.models.checkpoint import HubUnreachable
from kernel_cookbook.studies import Subject, accuracy, peers, trials
from kernel_cookbook.studies.reference import forward
from kernel_cookbook.system.cards import SIMULATED_CARDS, simulating

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import torch
from models.test_families import write
from models.tiny import TINY, weights_of, write_checkpoint
from models.tiny_llama import TINY as LLAMA

pytestmark = [pytest.mark.recipe("15"), pytest.mark.filterwarnings("error:stopped after")]
recipe = book.continuous_batching
PAGE = recipe.PAGE_SIZE
CPU, Load = torch.device("cpu"), recipe.Load
SCHEDULERS = [rung.run for rung in recipe.RUNGS]


def run(*arguments):
    return runner.run(recipe.RECIPE, Path(recipe.__file__), recipe.__doc__, list(map(str, arguments)))


# ---- The schedulers and the plan, with no kernels


def next_token(history, seed):
    return hash((*history, seed)) % 23


def alone(request):
    ids = list(request.prompt)
    for _ in range(request.max_tokens):
        if (token := next_token(ids, request.sampling.seed)) in request.end_tokens:
            break
        ids.append(token)
    return ids[len(request.prompt) :]


class PlainWorker:
    """Follows a plan as the kernels do. A slot holds all the ids up to its own, as a key depends on them all."""

    device, POISON = CPU, 99  # that id spoils every slot of its chunk, as NaN can

    def __init__(self, limit=9):
        self.limit, self.slots, self.spoilt, self.drawn, self.steps = limit, {}, set(), [], []

    def launch(self, step):
        tokens = sum(len(chunk.ids) for chunk in step)
        B, n, _ = shape = recipe.Shape.of(len(step), tokens, self.limit)
        plan = np.split(np.array(recipe.lay_out(step, shape)), np.cumsum([B + 1, B + 1, B, B, B, n]))
        offsets, page_offsets, lengths, seats, _, ids, pages = (part.tolist() for part in plan)
        assert len(set(seats[: len(step)]) - {-1}) == len(step) and not any(lengths[len(step) :])
        self.steps.append((len(step), tokens))
        drawn, written = [], []
        for b, (job, _, _) in enumerate(step):
            slots = [pages[page_offsets[b] + j // PAGE] * PAGE + j % PAGE for j in range(lengths[b])]
            new = [i if i >= 0 else max(self.drawn[~i], 0) for i in ids[offsets[b] : offsets[b + 1]]]
            old, mine = slots[: -len(new)], slots[-len(new) :]
            text = self.slots[old[-1]] if old else ()
            assert all(self.slots[slot] == text[: j + 1] for j, slot in enumerate(old)), "one text in all slots"
            for slot, token in zip(mine, new):
                self.slots[slot] = text = (*text, token)
            is_spoilt = self.POISON in new or not self.spoilt.isdisjoint(old)
            (self.spoilt.update if is_spoilt else self.spoilt.difference_update)(mine)
            written += mine
            drawn.append(-1 if is_spoilt else next_token(text, job.request.sampling.seed))
        assert len(set(written)) == len(written)
        self.drawn = drawn
        return lambda: (drawn, None)


def plain_loop(limit=4, pages=20, budget=64, scheduler=recipe.SharedPrefixes):
    loop = recipe.Loop(scheduler(limit, pages, budget), PlainWorker(limit), CPU)
    loop.ahead = 1
    return loop


def is_empty(loop):
    s = loop.scheduler
    is_free = sorted(s.free_pages) == list(range(s.pages)) and sorted(s.free_seats) == list(range(s.limit))
    return is_free and not any(s.holders) and not loop.has_work and not s.has_work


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
    budget=st.sampled_from([128, 1, 7, 32]),
    end_tokens=st.sampled_from([(), (3,), (3, 4, 5, 6)]),
    pauses=st.lists(st.integers(0, 6), min_size=7, max_size=7),
    aborted=st.sets(st.integers(0, 6), max_size=2),
)
def test_nothing_is_lost(scheduler, requests, limit, spare, budget, end_tokens, pauses, aborted):
    """Requests arrive at any time, and some leave early."""
    loop = plain_loop(limit, max([1, *map(recipe.pages_for, requests)]) + spare, budget, scheduler)
    answers = [Answer(request._replace(end_tokens=end_tokens)) for request in requests]
    for i, (answer, pause) in enumerate(zip(answers, pauses)):
        loop.add(answer)
        for _ in range(pause):
            loop.step()
        if i in aborted:
            loop.abort(answers[i // 2])
    while loop.has_work:
        loop.step()
    for answer in answers:
        expected = alone(answer.request)
        assert answer.finish_reason
        assert answer.ids == (expected[: len(answer.ids)] if answer.finish_reason == "abort" else expected)
    padding = limit * (scheduler is recipe.StaticBatches)
    assert is_empty(loop) and all(b <= limit and n <= budget + padding for b, n in loop.worker.steps)


@pytest.mark.parametrize("scheduler", SCHEDULERS[1:])
def test_an_end_token_may_arrive_at_any_moment_of_a_preemption(scheduler):
    preemptions = 0
    for end in range(23):
        requests = [Request([seed] * 14, 30, Sampling(seed=seed), {end}) for seed in range(3)]
        report = recipe.serve(scheduler, requests, Load(3, 3, 5), PlainWorker())
        assert report.tokens == list(map(alone, requests)) and report.pages_lost == 0
        preemptions += report.preemptions
    assert preemptions


def test_the_steps_that_the_recipe_draws():
    requests = [Request([1], count) for count in (8, 2, 3, 2, 5, 3)]
    workers = [PlainWorker() for _ in SCHEDULERS]
    steps = [recipe.serve(rung, requests, Load(6, 3, 9), w).steps for rung, w in zip(SCHEDULERS, workers)]
    assert steps == [23, 13, 13, 8, 8]
    assert [sum(rows for rows, _ in worker.steps) for worker in workers] == [23, 39, 23, 23, 23]


def test_a_long_prompt_is_prefilled_in_chunks_beside_the_decodes():
    loop = plain_loop(budget=17)
    loop.add(Answer(Request([1], 9)))
    loop.step()
    loop.run([Answer(Request([2] * 40, 1))])
    assert loop.worker.steps[:4] == [(1, 1), (2, 17), (2, 17), (2, 9)]


def test_a_common_prefix_is_prefilled_and_stored_once():
    requests = [Request([7] * (2 * PAGE) + [i, i], 4) for i in range(5)]
    apart, shared = (recipe.serve(rung, requests, Load(5, 5, 11), PlainWorker()) for rung in SCHEDULERS[3:])
    assert (apart.prefilled, shared.prefilled) == (5 * 33, 32 + 5)
    assert (apart.steps, shared.steps) == (8, 4) and apart.tokens == shared.tokens


def test_a_freed_prefix_stays_findable_until_its_pages_are_needed():
    loop = plain_loop(pages=6)

    def cached_tokens(prompt, count=1):
        loop.run([answer := Answer(Request(prompt, count))])
        assert answer.ids == alone(answer.request)
        return answer.cached_tokens

    assert cached_tokens([1] * 20, 30) == 0
    second_turn = [1] * 20 + alone(Request([1] * 20, 30)) + [5]
    assert [cached_tokens([2] * 10) for _ in range(9)] == [0] * 9, "these use only pages that nobody can find"
    assert cached_tokens(second_turn) == 48
    assert cached_tokens([3] * 64) == 0 and cached_tokens(second_turn) == 32, "the end goes first"


@pytest.mark.parametrize("together", [True, False])
def test_a_request_that_fails_disturbs_no_other_even_through_a_shared_page(together):
    loop, prefix = plain_loop(), [1] * PAGE
    bad, *good = (Answer(Request(prompt, 3)) for prompt in ([*prefix, PlainWorker.POISON], [*prefix, 2], [4]))
    loop.add(bad)
    while not together and loop.has_work:
        loop.step()
    loop.run(good)
    assert [answer.ids for answer in good] == [alone(answer.request) for answer in good]
    assert bad.finish_reason == "error" and "NaN" in str(bad.error) and is_empty(loop)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_error_ends_every_request_and_ctrl_c_only_that_of_its_caller(error, monkeypatch):
    loop, (mine, other) = plain_loop(), (Answer(Request([i], 9)) for i in (1, 2))
    loop.add(other)
    loop.step()
    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(loop.worker, "launch", lambda step: (_ for _ in ()).throw(error()))
        loop.run([mine])
    while loop.has_work:
        loop.step()
    if error is RuntimeError:
        assert isinstance(other.error, error) and mine.finish_reason == "error"
    else:
        assert other.ids == alone(other.request) and mine.finish_reason == "abort"
    loop.run([later := Answer(Request([3], 2))])
    assert later.ids == alone(later.request) and is_empty(loop)


def test_threads_share_a_batch():
    loop, threads = plain_loop(limit=8, pages=99), 8
    all_added = threading.Barrier(threads)

    def ask(i):
        loop.add(answer := Answer(Request([i], 5 + i % 11)))
        if i < threads:
            all_added.wait()
        loop.run_until(lambda: answer.finish_reason)
        return answer.ids == alone(answer.request)

    with ThreadPoolExecutor(threads) as pool:
        assert all(pool.map(ask, range(90), timeout=60))
    assert loop.worker.steps[0] == (threads, threads) and is_empty(loop)


def test_utilisation_counts_the_slots_that_hold_a_token():
    report = recipe.serve(recipe.Continuous, [Request([1] * 15, 3)], Load(1, 1, 2), PlainWorker())
    assert (report.slots_filled, report.slots_taken) == (15 + 16 + 17, 16 + 16 + 32)
    assert 0 < report.first_token_seconds[0] < report.seconds


def test_the_host_reads_a_step_only_once_the_next_is_queued():
    events, loop = [], plain_loop()

    def launch(step):
        events.append("queue")
        return lambda: events.append("read") or ([0], None)

    loop.worker.launch = launch
    loop.run([Answer(Request([1], 3))])
    assert events == ["queue", "queue", "read", "queue", "read", "read"]


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_a_request_larger_than_the_pool_is_refused_before_any_work(scheduler):
    assert recipe.serve(scheduler, [Request([1] * 40, 9)], Load(1, 2, 3), PlainWorker()).new_tokens == 9
    loop = plain_loop(2, 3, scheduler=scheduler)
    with pytest.raises(ValueError, match="needs 4 pages of 16 tokens, and the pool has 3"):
        loop.add(Answer(Request([1], 1)), Answer(Request([1] * 40, 10)))
    assert is_empty(loop)
    with pytest.raises(ValueError, match="limit"):
        scheduler(0, 3)


def test_sizes_are_rounded_up_to_few_shapes():
    sizes = np.arange(1, 129)
    rounded = np.array([recipe.round_up(int(n)) for n in sizes])
    assert (sizes <= rounded).all() and (2 * rounded < 3 * sizes + 1).all() and len(set(rounded)) == 14


def test_warming_up_records_every_shape_that_a_step_can_have():
    fused = book.llama_decode.best_engine(weights_of(LLAMA))
    worker, recorded = recipe.Worker(fused.decoder, 70, 1, 100, fused), set()
    worker.run = lambda work, *sizes: recorded.add(sizes[:2] if work == worker.fused_step else sizes[0])
    worker.record_graphs()
    assert all(recipe.Shape.of(b, n, 70) in recorded for b in range(1, 71) for n in range(b, 101))
    assert all((recipe.Shape.of(b, b, 70), (False,)) in recorded for b in range(1, 5))


@pytest.mark.parametrize(
    ("context", "pages", "variants"), [(8192, 999, 2), (400, 999, 2), (8192, 25, 2), (8192, 24, 1), (40, 1, 1)]
)
def test_warming_up_records_every_step_that_a_lone_request_can_take(monkeypatch, context, pages, variants):
    monkeypatch.setattr(recipe.Worker, "launch", lambda self, step: lambda: ([0] * len(step), None))
    sequence = book.llama_decode.best_engine(weights_of(replace(LLAMA, layers=1, context=context)))
    engine, recorded = recipe.Engine(sequence), set()
    sequence.launch_step = lambda split: recorded.add((split, sequence.sampling.temperature))
    engine.warm_up(pages)
    engine.record_lone_steps()
    assert recorded == {(split, heat) for split in [False, True][:variants] for heat in (0.0, 1.0)}
    assert is_empty(engine)


# ---- On the kernels


def serve(scheduler, weights, requests, limit, pages, budget=64):
    """Holds every draw's logits to the reference. The pool and all temporaries start out full of NaN."""
    logits, drawn_from = [], {}

    class Watched(Decoder):
        def logits(self, states):
            logits.append(super().logits(states))
            return logits[-1]

    class Watching(recipe.Worker):
        def queue(self, step):
            super().queue(step)
            for (job, _, _), row in zip(step, logits[-1]):
                if job.cached == job.length:
                    drawn_from.setdefault(id(job.request), []).append(row)

    with guarded() as guards:
        worker = Watching(Watched(weights), limit, pages, budget)
        worker.graphs = None
        report = recipe.serve(scheduler, requests, Load(0, limit, pages, budget), worker)
    assert guards.intact() and report.pages_lost == 0
    for request, tokens in zip(requests, report.tokens):
        rows = torch.stack(drawn_from[id(request)])
        trials.compare_logits(rows, weights, request.prompt + tokens[:-1])
        assert len(tokens) == request.max_tokens and tokens == rows.argmax(1).tolist()
    return report


def serve_gpt2(scheduler, config, device, *arguments):
    return serve(scheduler, weights_of(config, "fp32", device), *arguments)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny"), eos_token_id=None)


def test_prompts_around_the_edge_of_a_page_each_twice(device):
    ids = torch.randint(257, (17,)).tolist()
    requests = [Request(ids[:length], 18 - length) for length in (15, 16, 17) * 2]
    assert serve_gpt2(recipe.SharedPrefixes, TINY, device, requests, 6, 14).prefilled == 2 * (14 + 15)


def test_three_pages_for_two_sequences_that_need_three_each(device):
    requests = [Request(torch.randint(257, (16,)).tolist(), 18) for _ in range(2)]
    assert serve_gpt2(recipe.Continuous, replace(TINY, layers=1), device, requests, 2, 3).preemptions == 1


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("config", [TINY, LLAMA], ids=lambda config: config.model_type)
def test_both_kinds_of_block_in_every_precision(device, config, precision):
    weights = weights_of(replace(config, layers=2 if precision == "fp32" else 1), precision, device)
    requests = [Request(torch.randint(203, (length,)).tolist(), count) for length, count in ((19, 1), (1, 2))]
    serve(recipe.Continuous, weights, requests, 2, 4, budget=16)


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
    assert model.generate(["a", "b"], max_tokens=0) == ["", ""]


def test_an_end_token_stops_only_its_own_prompt(tmp_path, device):
    weights, prompts = weights_of(TINY), [[1, 2], [3]]
    first, other = (int(forward(weights, prompt)[-1].argmax()) for prompt in prompts)
    model = kc.from_pretrained(write_checkpoint(tmp_path, eos_token_id=first), "fp32", device=device)
    second = int(forward(weights, [3, other])[-1].argmax())
    assert model.generate_ids(prompts, max_tokens=2, temperature=0) == [[], [other, second]]


@pytest.mark.parametrize("config", [TINY, LLAMA], ids=lambda config: config.model_type)
def test_a_lone_request_gets_the_fused_step_and_others_can_join_it(device, config):
    """The fused step fills its pages, with its ids for the penalties, and they are found again later."""
    weights = weights_of(replace(config, layers=1), "fp32", device)
    sequence = getattr(book, config.family.step).best_engine(weights)
    engine, sampling = recipe.Engine(sequence), Sampling(presence_penalty=9.0, prompt_length=13)
    engine.burst, engine.ahead, solos = 1, 1, []
    first, second = Answer(Request(list(range(13)), 7, sampling)), Answer(Request([9], 1))
    engine.warm_up(pages=4) if device.type == "cpu" else engine.make_pool(engine.limit, 4)
    engine.add(first)
    while engine.has_work:
        engine.step()
        solos.append(engine.solo is not None)
        if len(solos) == 3:
            engine.add(second)
    assert solos == [False, True, True, False, True, True, True]
    engine.run([third := Answer(Request([*range(13), *first.ids], 1))])
    assert third.cached_tokens == PAGE and is_empty(engine)

    logits = forward(weights, third.request.prompt)[12:]
    assert third.ids == [logits[-1].argmax()] and second.ids == [forward(weights, [9]).argmax()]
    for i, token in enumerate(first.ids):
        logits[i, first.ids[:i]] -= 9
        assert token == logits[i].argmax()


def test_a_few_requests_share_the_fused_pass(device, monkeypatch):
    """They cross the edge of a page at different steps, and the longest is past a short context."""
    monkeypatch.setattr(book.llama_decode, "SHORT_CONTEXT", 16)
    weights, rows = weights_of(replace(LLAMA, layers=1), "fp32", device), []
    engine = recipe.Engine(sequence := book.llama_decode.best_engine(weights))
    fused = sequence.forward
    sequence.forward = lambda ids, *rest: rows.append((len(ids), rest[-1])) or fused(ids, *rest)
    answers = [Answer(Request(list(range(n, 2 * n)), count, logprobs=0)) for n, count in ((15, 3), (16, 2))]
    engine.run(answers)
    assert {(2, True), (1, True)} <= set(rows) and is_empty(engine)
    for answer in answers:
        logits = forward(weights, [*answer.request.prompt, *answer.ids[:-1]])[-len(answer.ids) :]
        values, ids = logits.log_softmax(1).max(1)
        assert answer.ids == ids.tolist()
        assert [x.logprob for x in answer.logprobs] == pytest.approx(values.tolist(), abs=1e-4)


def test_longrope_changes_its_table_for_the_whole_sequence(tmp_path, device):
    """Past 4 tokens: one sequence gets there in the fused step, and the other starts there."""
    theirs, model = write(tmp_path, "phi3, long"), kc.from_pretrained(tmp_path, "fp32", device=device)
    for prompt, count, logprobs in (([5, 9, 2], 3, None), ([5, 9, 2, 7], 2, 0), ([5, 9, 2, 7, 1], 1, 0)):
        answer = model.complete(prompt, max_tokens=count, temperature=0, logprobs=logprobs)
        rows = torch.stack([theirs(prompt + answer.ids[:i])[-1] for i in range(count)]).log_softmax(1)
        assert answer.ids == rows.argmax(1).tolist()
        if answer.logprobs:
            assert [x.logprob for x in answer.logprobs] == pytest.approx(rows.amax(1).tolist(), abs=1e-4)
    torch.testing.assert_close(model.logits(prompt).cpu(), theirs(prompt), atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="context=4"):
        kc.from_pretrained(tmp_path, "fp32", device=device, draft="lookup")


def test_the_same_call_gives_the_same_bits_although_the_second_finds_its_prefix(folder, device):
    model = kc.from_pretrained(folder, "fp16", device=device)
    first, again = (model.complete(range(19), max_tokens=2, seed=1, logprobs=2) for _ in range(2))
    assert (first.cached_tokens, again.cached_tokens) == (0, PAGE) and first.logprobs == again.logprobs


def test_log_probabilities_are_those_of_the_raw_logits(folder, device):
    model, prompts = kc.from_pretrained(folder, "fp32", device=device), [[1, 2], [3], [4]]
    answers = model.complete(prompts, max_tokens=2, logprobs=[3, None, 0], repetition_penalty=0.1, seed=0)
    assert answers[1].logprobs is None
    for answer, count in ((answers[0], 3), (answers[2], 0)):
        rows = forward(weights_of(TINY), [*answer.request.prompt, answer.ids[0]])[-2:].log_softmax(1)
        for (token, logprob, top), drawn, row in zip(answer.logprobs, answer.ids, rows, strict=True):
            values, ids = row.topk(count)
            assert token == drawn and list(top) == ids.tolist()
            assert [logprob, *top.values()] == pytest.approx([float(row[token]), *values.tolist()], abs=1e-4)


@pytest.mark.parametrize("seat_bytes", [0, 2**20], ids=["pages alone", "with recurrent state"])
def test_the_pool_grows_with_the_demand_and_is_kept(monkeypatch, seat_bytes):
    monkeypatch.setattr(recipe.Worker, "launch", lambda self, step: lambda: ([0] * len(step), None))
    monkeypatch.setattr(PagedCache, "sizes", lambda weights: (1000, seat_bytes))
    engine, workers = recipe.Engine(SequenceEngine(Decoder(weights_of(TINY)), graphs=False)), []
    for count in (5, 2, 70, 1100, 1200):
        engine.run(answers := [Answer(Request([1] * 30, 2)) for _ in range(count)])
        assert all(answer.ids == [0, 0] for answer in answers)
        assert answers[-1].cached_tokens == (0 if seat_bytes else PAGE)
        workers.append(engine.worker)
    assert workers[0] is workers[1] is not workers[2] is not workers[3] is workers[4]
    assert engine.scheduler.limit == (255 if seat_bytes else recipe.LIMIT)
    engine.release_memory()
    assert engine.worker is None


@pytest.mark.parametrize("prompts", [[1, 2, 3], [[1, 2, 3], [4]]], ids=["one", "a list"])
def test_after_running_out_of_memory_anywhere_the_next_call_works(folder, device, monkeypatch, prompts):
    model, attention = kc.from_pretrained(folder, "fp32", device=device), Decoder.attention
    generate = partial(model.generate_ids, prompts, max_tokens=2, temperature=0)
    expected = kc.from_pretrained(folder, "fp32", device=device).generate_ids(prompts, max_tokens=2, temperature=0)
    for allowed in (1, 5) if device.type == "cuda" else (1,):  # on a GPU, the second is while a graph is recorded
        calls = iter(range(allowed))

        def failing(*arguments, calls=calls):
            if next(calls, None) is None:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return attention(*arguments)

        with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
            patch.setattr(Decoder, "attention", failing)
            generate()
        assert model.engine.worker is None
    assert generate() == expected


@pytest.mark.gpu
def test_a_full_gpu_is_an_error_and_the_pool_can_be_released(tmp_path):
    config = replace(TINY, width=256, heads=2, kv_heads=2, head_size=128, layers=8, context=1024)
    model = kc.from_pretrained(write_checkpoint(tmp_path, config, eos_token_id=None), "fp32")
    generate = partial(model.generate_ids, [[i] * 1000 for i in range(8)], max_tokens=2, temperature=0)
    model.release_memory()
    before, total = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[1]
    expected, failures = generate(), 0
    needed = torch.cuda.memory_allocated() - before
    model.release_memory()
    assert torch.cuda.memory_allocated() == before and needed > 1e8
    for share in (0.2, 0.8, 0.9, 0.95, 1.0):  # from within the pool to within the graphs
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + share * needed) / total)
        try:
            generate()
        except torch.OutOfMemoryError:
            failures += 1
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        assert generate() == expected
        model.release_memory()
    assert failures


@pytest.mark.parametrize("arch", SIMULATED_CARDS)
def test_its_kernels_compile_for_every_card(arch):
    with simulating(arch), planning() as launches:
        packed = Decoder(weights_of(TINY, "fp16"))
        recipe.serve(
            recipe.Continuous,
            [Request([1, 2], 1, logprobs=1)],
            Load(1, 1, 1),
            recipe.Rehearsal(recipe.Worker(packed, 1, 1)),
        )
    ours = [launch for launch in launches if recipe.__file__ in launch.variant.source]
    assert [launch.compile().spilled_bytes for launch in ours] == [0] * 3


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


def come_and_go(device, config, count, draft):
    """Requests arrive, share prefixes, are aborted and are preempted, and the batch is often down to one."""
    weights, draw = weights_of(replace(config, layers=1, context=64), "fp32", device), random.Random(0)
    sequence, start = getattr(book, config.family.step).best_engine(weights), list(range(PAGE))
    engine = book.speculative_decoding.engine_for(sequence) if draft else recipe.Engine(sequence)
    engine.make_pool(8, 6)
    engine.is_fixed, engine.ahead, engine.burst, answers, solos = True, 1, 3, [], set()
    for i in range(count):
        prompt = start * draw.randrange(2) + draw.choices(range(9), k=draw.randint(1, 17))
        sampling = Sampling(draw.choice([0, 2]), seed=i, frequency_penalty=i % 2, prompt_length=len(prompt))
        answers.append(Answer(Request(prompt, draw.randint(1, 30), sampling, frozenset(range(200, 205)))))
        engine.add(answers[-1])
        for _ in range(draw.choice([0, 0, 2, 5, 40])):
            engine.step()
            solos.add(engine.solo)
        if i % 10 == 5:
            engine.abort(answers[-draw.randint(1, 3)])
    engine.run(answers)
    engine.step()
    assert is_empty(engine) and engine.status().preemptions and len(solos) > 2
    alone = recipe.InTurns(sequence)
    for answer in answers:
        alone.run([expected := Answer(answer.request)])
        assert answer.ids == expected.ids[: len(answer.ids) if answer.finish_reason == "abort" else None]


@pytest.mark.gpu
@pytest.mark.parametrize("draft", [False, True])
@pytest.mark.parametrize("config", [TINY, LLAMA], ids=lambda config: config.model_type)
def test_each_of_many_requests_that_come_and_go_gets_its_text_alone(config, draft):
    come_and_go("cuda", config, 300, draft)


@pytest.mark.gpu
def test_queueing_a_step_never_waits_for_the_gpu():
    packed = Decoder(weights_of(TINY, "fp16", "cuda"))
    worker, scheduler = recipe.Worker(packed, 2, 4), recipe.Continuous(2, 4)
    scheduler.waiting.append(recipe.Job(Answer(Request([1, 2], 2))))
    expected = worker.launch(step := scheduler.next_step())()
    torch.cuda._sleep(10**9)
    wait = worker.launch(step)
    assert not torch.cuda.current_stream().query()
    assert wait() == expected


@pytest.mark.gpu
def test_no_kernel_of_torch_runs_in_a_step(folder):
    model = kc.from_pretrained(folder, "fp16")
    generate = partial(model.generate_ids, [[1] * 20, [2]], max_tokens=[3, 30], presence_penalty=1.0)
    generate()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        generate()
    names = {event.name for event in profile.events()}
    assert {"unpack", "advance"} <= names and not [name for name in names if "at::" in name]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_real_model_in_fp32_writes_the_same_text_in_a_crowded_pool(name):
    try:
        model = kc.from_pretrained(name, "fp32")
    except HubUnreachable as error:
        pytest.skip(str(error))
    text = model.tokenizer.encode(accuracy.PROSE.read_text("utf-8"))
    prompts = [text[:40] + text[50 * i : 57 * i + 1] for i in range(12)]
    expected = [model.generate_ids(prompt, max_tokens=48, temperature=0) for prompt in prompts]
    assert model.generate_ids(prompts, max_tokens=48, temperature=0) == expected
    requests = [Request(prompt, 48, end_tokens=model.defaults.end_tokens) for prompt in prompts]
    worker = recipe.Worker(model._engine.decoder, 8, 20)
    report = recipe.serve(recipe.SharedPrefixes, requests, Load(12, 8, 20), worker)
    assert report.tokens == expected and report.preemptions


# ---- The studies, and the command line


def test_the_yardstick_answers_each_request_as_if_alone():
    requests = [Request([5, 9, 200], 2), Request([7], 4), Request([1, 2], 1)]
    model = peers.load_transformers(Subject.random("", TINY), torch.device("cpu"), torch.float32)
    report = recipe.transformers_batches(model, requests, 2)
    recipe.verify(report, requests, weights_of(TINY), 0.0)
    assert report.steps == 4 + 1


def test_wrong_answers_and_lost_pages_are_caught():
    weights, requests = weights_of(TINY), [Request([1], 1)]
    best = int(forward(weights, [1]).argmax())
    recipe.verify(recipe.Report([[best]]), requests, weights, 0.0)
    for report in (recipe.Report([[best ^ 1]]), recipe.Report([[]]), recipe.Report([[best]], pages_lost=1)):
        with pytest.raises(Mismatch):
            recipe.verify(report, requests, weights, 0.0)


def test_the_workload_is_the_same_but_for_its_prefix():
    plain, alike = recipe.random_requests(50, 1000), recipe.random_requests(50, 1000, prefix=32)
    assert [(len(r.prompt) + 32, r.max_tokens) for r in plain] == [(len(r.prompt), r.max_tokens) for r in alike]
    assert len({tuple(r.prompt[:32]) for r in alike}) == 1 and len({tuple(r.prompt[:16]) for r in plain}) == 50


def test_the_check_passes_and_fails_a_key_that_ignores_what_came_before(device, tmp_path, monkeypatch):
    flags = ["--check", "--rung", "prefixes", *["--simulate"] * (device.type == "cpu")]
    assert run(*flags, "--json", tmp_path / "out.json") == 0
    assert re.findall(r'"status": "(\w+)"', json.dumps(json.loads((tmp_path / "out.json").read_text()))) == ["ok"]
    key = recipe.SharedPrefixes.key
    monkeypatch.setattr(recipe.SharedPrefixes, "key", staticmethod(lambda *arguments: key(*arguments)[1:]))
    assert run(*flags) == 1


def test_emit_cuda(tmp_path):
    assert run("--simulate", "--emit-cuda", tmp_path) == 0
    assert {"unpack", "embed"} <= {path.name.split(".")[1] for path in tmp_path.glob("*.cu")}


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
