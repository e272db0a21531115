"""Chat templates, and text from tokenizers that add a start token or drop a leading space."""

import json

from kernel_cookbook.models import Model
from kernel_cookbook.models.chat import ChatTemplate
from kernel_cookbook.models.checkpoint import Checkpoint, HubUnreachable
from kernel_cookbook.models.families import LLAMA

import pytest
import tokenizers
from models.tiny import END, CountingEngine, write_checkpoint
from models.tiny_llama import write_llama

pytestmark = pytest.mark.recipe("14")
CONVERSATION = [
    {"role": "system", "content": "Be <brief> & naïve."},
    {"role": "user", "content": "{{ 1 + 1 }}?"},
    {"role": "assistant", "content": " 2 "},
    {"role": "user", "content": "Why?"},
]
TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == "assistant" %}{% continue %}{% endif %}
    {{ message | tojson }}{{ eos_token }}
{% endfor %}
{% if tools is none and add_generation_prompt %}{{ strftime_now("%%") }}{% endif %}"""


def with_template(folder, template):
    bos = {"__type": "AddedToken", "content": "<|endoftext|>"}
    settings = {"chat_template": template, "bos_token": bos, "eos_token": "<|user|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return Checkpoint(folder)


@pytest.mark.parametrize("place", ["tokenizer_config.json", "a list", "chat_template.jinja", "the real model"])
def test_renders_as_transformers_does(tmp_path, place):
    transformers = pytest.importorskip("transformers")
    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": TEMPLATE}]
    checkpoint = with_template(
        write_llama(tmp_path), {"a list": named, "chat_template.jinja": "no"}.get(place, TEMPLATE)
    )
    if place == "chat_template.jinja":
        (tmp_path / place).write_text(TEMPLATE)
    elif place == "the real model":
        try:
            checkpoint = Checkpoint(LLAMA.default)
            checkpoint.files.find("tokenizer.json")
        except HubUnreachable as error:
            pytest.skip(str(error))
    rendered = ChatTemplate(checkpoint).render(CONVERSATION)
    theirs = transformers.AutoTokenizer.from_pretrained(checkpoint.folder, local_files_only=True)
    assert rendered == theirs.apply_chat_template(CONVERSATION, tokenize=False, add_generation_prompt=True)
    assert "{{ 1 + 1 }}" in rendered


def test_a_prompt_has_one_start_token_with_or_without_a_template(tmp_path):
    engine = CountingEngine()
    model = Model(engine, with_template(write_llama(tmp_path), "{{ bos_token + messages[0].content }}"))
    assert model.chat("a", max_tokens=2) == model.generate("a", max_tokens=2) == "bc"
    assert list(model.stream_chat([{"role": "user", "content": "a"}], max_tokens=2)) == ["b", "c"]
    assert [ids for ids, _ in engine.starts] == [[END, 64]] * 3
    with pytest.raises(ValueError, match="messages has 41 tokens"):
        model.chat("a" * 40)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        ("{% for %}", "chat template of .* failed"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
    ],
)
def test_a_template_that_fails_or_leaves_the_sandbox(tmp_path, template, message):
    with pytest.raises(ValueError, match=message):
        ChatTemplate(with_template(write_checkpoint(tmp_path), template)).render("hello")


@pytest.mark.parametrize(
    ("messages", "error"),
    [(None, TypeError), (["hi"], TypeError), ([{"role": "user"}], TypeError), ([], ValueError)],
)
def test_bad_messages(tmp_path, messages, error):
    with pytest.raises(error, match="messages"):
        ChatTemplate(with_template(write_checkpoint(tmp_path), TEMPLATE)).render(messages)


def test_a_template_that_is_not_cached_is_blamed_on_the_network(tmp_path, monkeypatch):
    def unreachable(*names):
        raise HubUnreachable("no network")

    checkpoint = Checkpoint(write_checkpoint(tmp_path))
    monkeypatch.setattr(checkpoint.files, "find", unreachable)
    with pytest.raises(HubUnreachable):
        ChatTemplate(checkpoint)


def test_the_space_before_the_first_new_word_is_kept(tmp_path):
    """SentencePiece's decoder, which Llama 2 has, strips it from the start of a text."""
    words = ["▁one", "▁two", ",", "▁three"]
    codec = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}))
    codec.pre_tokenizer, codec.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    codec.save(str(write_checkpoint(tmp_path) / "tokenizer.json"))
    model = Model(CountingEngine(), Checkpoint(tmp_path))
    assert model.generate("one", max_tokens=3) == "".join(model.stream("one", max_tokens=3)) == " two, three"
