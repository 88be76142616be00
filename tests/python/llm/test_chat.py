"""Chat templates give transformers' text, and can do nothing else."""

import json

import pytest

from .folders import TEMPLATE, greedy

MESSAGES = [
    {"role": "system", "content": "Be <brief> & {{ exact }}."},
    {"role": "user", "content": "Zoë asks:\n日本?"},
    {"role": "assistant", "content": "It is "},
]
TOOLS = [{"type": "function", "function": {"name": "zoë<'s>", "description": "…", "parameters": {}}}]
CONTINUING = {"add_generation_prompt": False, "continue_final_message": True}
FEATURES = """{% set seen = namespace(count=0) %}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% set seen.count = seen.count + 1 %}
    {% generation %}{{ message.content | trim }}{% endgeneration %}|
{% endfor %}
{{ dict(z=seen.count, a='é') | tojson(indent=2) }} {{ strftime_now('%C') }} {{ documents is none }}
"""


@pytest.fixture(scope="module")
def llm(tiny):
    return tiny.open()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_generation_prompt": False},
        CONTINUING,
        {"tools": TOOLS},
        {"chat_template_kwargs": {"speaker": "smith"}},
        {"chat_template": FEATURES},
        {"chat_template": FEATURES, **CONTINUING},
    ],
    ids=lambda options: "+".join(options),
)
def test_the_prompt_is_transformers(llm, tiny, options):
    theirs = {"add_generation_prompt": True, **options}
    theirs |= theirs.pop("chat_template_kwargs", {})
    expected = tiny.tokenizer.apply_chat_template(MESSAGES, tokenize=False, **theirs)
    (result,) = llm.chat(MESSAGES, greedy(3), **options)
    assert result.prompt == expected
    assert result.prompt_token_ids == tiny.tokenizer.encode(expected, add_special_tokens=False)
    assert result.outputs[0].token_ids == tiny.greedy(result.prompt_token_ids, 3)


def test_many_conversations(llm, tiny):
    conversations = [MESSAGES[:2], MESSAGES[1:2]]
    expected = tiny.tokenizer.apply_chat_template(conversations, tokenize=False, add_generation_prompt=True)
    assert [result.prompt for result in llm.chat(conversations, greedy(1))] == expected


def test_messages_in_openais_form(llm):
    call = {"function": {"name": "f", "arguments": '{"x": 1}'}}
    parts = [{"type": "text", "text": text} for text in "ab"]
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": None, "tool_calls": [call]}]
    template = (
        "{{ messages[0].content }}|{{ messages[1].content }}|{{ messages[1].tool_calls[0].function.arguments.x }}"
    )
    assert llm.chat(messages, greedy(1), chat_template=template)[0].prompt == "a\nb||1"
    assert call["function"]["arguments"] == '{"x": 1}'


def test_templates_in_the_tokenizers_config(llm, tiny, tmp_path):
    named = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": "tools"}]
    saved = tiny.copy(tmp_path / "copy", tokenizer_config={"chat_template": named})
    (saved.folder / "chat_template.jinja").unlink()
    other = saved.open()
    assert other.chat(MESSAGES, greedy(1))[0].prompt == llm.chat(MESSAGES, greedy(1))[0].prompt
    assert other.chat(MESSAGES, greedy(1), tools=TOOLS)[0].prompt == "tools"
    (saved.folder / "tokenizer_config.json").write_text('{"chat_template": ["default"]}')
    with pytest.raises(ValueError, match=r"chat_template in .*tokenizer_config\.json"):
        saved.open()


def test_files_as_notepad_saves_them(llm, tiny, tmp_path):
    saved = tiny.copy(tmp_path / "copy")
    for file in (*saved.folder.glob("*.json"), saved.folder / "chat_template.jinja"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\r", b"").replace(b"\n", b"\r\n"))
    assert saved.open().chat(MESSAGES, greedy(5))[0].outputs == llm.chat(MESSAGES, greedy(5))[0].outputs


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.json }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% for %}", "the chat template failed"),
        ("{{ 1 + messages }}", "the chat template failed"),
    ],
)
def test_a_template_that_fails(llm, template, words):
    with pytest.raises(ValueError, match=words):
        llm.chat(MESSAGES, chat_template=template)


def test_the_tokenizer_answers_as_transformers(llm, tiny):
    ours, theirs = llm.get_tokenizer(), tiny.tokenizer
    text = json.dumps(MESSAGES, ensure_ascii=False)
    for ask in (
        len,
        lambda each: (each.bos_token, each.bos_token_id, each.eos_token_id),
        lambda each: each([text, "a"], add_special_tokens=False)["input_ids"],
        lambda each: each.batch_decode([each.encode(text), each(text).input_ids], skip_special_tokens=True),
        lambda each: (each.convert_tokens_to_ids("<turn>"), each.convert_ids_to_tokens([0, 99]), each.decode(0)),
        lambda each: each.apply_chat_template(MESSAGES, tokenize=False, speaker="smith", add_generation_prompt=True),
    ):
        assert ask(ours) == ask(theirs)
