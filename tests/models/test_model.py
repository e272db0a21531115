"""The generation loop and the Model class, on an engine that only counts."""

from concurrent.futures import ThreadPoolExecutor

from kernel_cookbook.models import Model, generation
from kernel_cookbook.models.checkpoint import Checkpoint
from kernel_cookbook.workload import LIMIT_VARIABLE

import numpy as np
import pytest
import torch
from models.tiny import END, CountingEngine, write_checkpoint

pytestmark = [pytest.mark.recipe("08"), pytest.mark.filterwarnings("error:stopped after")]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return Checkpoint(write_checkpoint(tmp_path_factory.mktemp("tiny"), eos_token_id=[END, 200]))


@pytest.fixture
def model(checkpoint, device):
    return Model(CountingEngine(device), checkpoint)


@pytest.mark.parametrize("count", [0, 1, 2, generation.BATCH + 1, generation.BATCH + 2, 38])
def test_exactly_max_tokens_are_made(device, count):
    engine = CountingEngine(device)
    assert Model(engine).generate_ids([1, 9], max_tokens=count) == list(range(10, 10 + count))
    assert engine.steps == count


def test_text_in_and_out(model):
    assert model.generate("a", max_tokens=3) == "bcd"
    assert model.generate(["a", "xA"], max_tokens=2) == ["bc", "BC"]
    assert model.generate([]) == []
    assert list(model.stream("a", max_tokens=3)) == ["b", "c", "d"]


def test_control_characters_come_back_unchanged(model):
    assert model.generate("\x1a", max_tokens=2) == "".join(model.stream("\x1a", max_tokens=2)) == "\x1b\x1c"


def test_ids_of_any_kind(model):
    for ids in ([3, 4], (3, 4), range(3, 5), torch.tensor([3, 4]), np.array([3, 4]), [np.int64(4)]):
        assert model.generate_ids(ids, max_tokens=1) == [5]
    for ids in ([[1], [7, 8]], torch.tensor([[1], [8]]), [torch.tensor([1]), np.array([8])]):
        assert model.generate_ids(ids, max_tokens=1) == [[2], [9]]
    assert model.logits([]).shape == (0, 257)


def test_any_end_token_stops_it(model):
    assert model.generate_ids([197]) == [198, 199]
    assert model.generate_ids([200, 255]) == []


def test_an_empty_prompt_starts_from_the_start_token(model):
    assert model.generate("", max_tokens=1) == "!"
    assert model.generate_ids([], max_tokens=2) == [0, 1]
    with pytest.raises(ValueError, match="no bos_token_id"):
        Model(CountingEngine()).generate_ids([])


def test_the_context_limit(device):
    model = Model(CountingEngine(device, context=1024))
    with pytest.warns(UserWarning, match="stopped after 4 of 10 new tokens: the context holds 1024") as caught:
        assert model.generate_ids([0] * 1020, max_tokens=10) == [1, 2, 3, 4]
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="stopped after 0 of"):
        assert model.generate_ids([0] * 1024) == []
    for call in (model.generate_ids, model.logits):
        with pytest.raises(ValueError, match="1025 tokens and the context holds 1024"):
            call([0] * 1025)


def test_overlapping_streams_do_not_disturb_each_other(model):
    lower, upper = model.stream("a", max_tokens=25), model.stream("A", max_tokens=25)
    pairs = []
    for pair in zip(lower, upper):
        pairs.append("".join(pair))
        model.logits([1])
    assert pairs == [letter + letter.upper() for letter in "bcdefghijklmnopqrstuvwxyz"]


def test_threads_take_turns(model):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda first: model.generate_ids([first], max_tokens=30), range(40)))
    assert results == [list(range(first + 1, first + 31)) for first in range(40)]


def test_seeds():
    engine = CountingEngine()
    for seed in (7, 2**64 - 1, None, None):
        Model(engine).generate_ids([1], max_tokens=1, seed=seed)
    torch.manual_seed(0)
    Model(engine).generate_ids([1], max_tokens=1)
    seven, largest, fresh, other, repeated = (sampling.seed for _, sampling in engine.starts)
    assert (seven, largest) == (7, -1) and fresh != other and repeated == fresh


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("max_tokens", -1, ValueError),
        ("max_tokens", 2.0, TypeError),
        ("temperature", -0.1, ValueError),
        ("temperature", float("nan"), ValueError),
        ("temperature", 1e39, ValueError),
        ("temperature", "hot", TypeError),
        ("top_k", -1, ValueError),
        ("top_k", True, TypeError),
        ("top_p", 1.5, ValueError),
        ("seed", 2**64, ValueError),
        ("seed", 0.5, TypeError),
        ("prompt", None, TypeError),
        ("prompt", [1, 2], TypeError),
        ("prompt", "x" * 41, ValueError),
    ],
)
def test_bad_arguments_are_named_before_any_work(checkpoint, name, value, error):
    engine = CountingEngine()
    model = Model(engine, checkpoint)
    for call in (model.generate, model.stream):
        with pytest.raises(error, match=name):
            call(**{"prompt": "a", name: value})
    assert not engine.starts


@pytest.mark.parametrize(
    ("ids", "error"),
    [([257], ValueError), ([-1], ValueError), ([1.0], TypeError), ("abc", TypeError), (5, TypeError)],
)
def test_bad_ids(ids, error):
    model = Model(CountingEngine())
    for call in (model.generate_ids, model.logits):
        with pytest.raises(error, match="token_ids"):
            call(ids)


def test_the_simulator_shows_progress_and_refuses_too_much(capsys, monkeypatch):
    monkeypatch.delenv(LIMIT_VARIABLE, raising=False)
    engine = CountingEngine(context=1024)
    engine.multiply_adds_a_token = 124_000_000
    model = Model(engine)
    model.generate_ids([1], max_tokens=2)
    out, err = capsys.readouterr()
    assert not out and "token 2 of 2" in err
    for call in (lambda: model.generate_ids([1], max_tokens=1000), lambda: model.logits([1] * 1000)):
        with pytest.raises(ValueError, match=LIMIT_VARIABLE):
            call()
    assert engine.steps == 2
