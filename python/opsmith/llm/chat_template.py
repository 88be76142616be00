"""Chat templates, with the names and the white space that transformers gives them. A template is a stranger's code."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from opsmith.llm.extra import needed_for

with needed_for("a chat template"):
    import jinja2.ext
    import jinja2.nodes
    import jinja2.parser
    import jinja2.sandbox

# Follows a message that is to be continued. The space shows whether the template trims its messages.
_CUT = "OPSMITH_CUTS_THE_PROMPT_HERE "


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """jinja2's own filter escapes for HTML and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


@functools.lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    # The class itself would offer `dict.update`, which the sandbox denies to a dict.
    sandbox.globals["dict"] = lambda *items, **named: dict(*items, **named)
    return sandbox.from_string(source)


def _as_templates_expect(message: Any) -> dict[str, Any]:
    """From OpenAI's form: content in parts becomes one text, and a call's arguments become an object."""
    if not isinstance(message, dict) or "role" not in message:
        raise TypeError(f'a message must be a dict with a "role" and a "content", but one is {message!r:.80}')
    content = message.get("content") or ""
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise TypeError(f"a message's content must be text, but one is {content!r:.80}")
    for call in message.get("tool_calls") or ():
        if isinstance(arguments := call.get("function", {}).get("arguments"), str):
            call["function"]["arguments"] = json.loads(arguments or "{}")
    return {key: value for key, value in message.items() if value is not None} | {"content": content}


def render(source: str, messages: Sequence[Any], variables: Mapping[str, Any], continue_final_message: bool) -> str:
    if continue_final_message and variables["add_generation_prompt"]:
        raise ValueError("continue_final_message leaves no place for a new message; pass add_generation_prompt=False")
    # A copy in plain data, so that the template can call no method of the caller's objects.
    plain = json.loads(json.dumps({**variables, "messages": list(messages)}))
    plain["messages"] = list(map(_as_templates_expect, plain["messages"]))
    if not plain["messages"]:
        raise ValueError("a conversation needs at least one message")
    if continue_final_message:
        plain["messages"][-1]["content"] += _CUT
    try:
        text = _compile(source).render(plain)
    except Exception as error:  # a template can raise whatever Python's operators do
        raise ValueError(f"the chat template failed: {error}") from error
    if not continue_final_message:
        return text
    before, found, after = text.rpartition(_CUT.strip())
    if not found:
        raise ValueError("the chat template leaves out the final message, so it cannot be continued")
    return before if after.startswith(" ") else before.rstrip()
