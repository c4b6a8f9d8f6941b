"""Renders chats with a model's Jinja template, as `transformers` does, and finds what the assistant wrote.

chat_template.cpp runs it, and they exchange lines of JSON. The first request is the setup, and each later one is a line
for each record and then an empty line. A reply is {"error": ...}, or a list with an entry for each record: that again,
or its text in pieces, of which the odd ones are targets.
"""

import contextlib
import json
import os
import re
import signal
import sys
import unicodedata
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any, NoReturn

Message = dict[str, Any]
Span = tuple[int, int]
Render = Callable[[list[Message], bool], str]

# Before this, a template could escape the sandbox.
LEAST_JINJA = (3, 1, 6)
MOST_SECONDS = 20
# Text that no template writes itself.
MARK = "\ue000"
ROLES = {"system", "user", "assistant", "tool"}
FORM = 'write it as "messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]'


class Refusal(Exception):
    """Its message is for the user."""


def reply(value: object) -> None:
    sys.stdout.buffer.write(json.dumps(value, ensure_ascii=False).encode() + b"\n")
    sys.stdout.buffer.flush()


def make_sandbox(on_generation: Callable[[str], None]) -> Any:
    """With the options, filters and functions that `transformers` gives a template."""
    way_out = f"run `{sys.executable} -m pip install -U jinja2`, or name another Python in CINCH_PYTHON"
    try:
        import jinja2
        import jinja2.ext
        import jinja2.sandbox
    except ImportError:
        raise Refusal(f"chat templates need Jinja2; {way_out}") from None
    if tuple(map(int, re.findall(r"\d+", jinja2.__version__)[:3])) < LEAST_JINJA:
        raise Refusal(f"chat templates need the sandbox of Jinja2 3.1.6, not of {jinja2.__version__}; {way_out}")

    class Generation(jinja2.ext.Extension):
        tags = {"generation"}

        def parse(self, parser: Any) -> Any:
            line = next(parser.stream).lineno
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            return jinja2.nodes.CallBlock(self.call_method("_write"), [], [], body).set_lineno(line)

        def _write(self, caller: Callable[[], str]) -> str:
            on_generation(text := caller())
            return text

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(
        value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
    ) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)

    class Namespace(jinja2.utils.Namespace):
        """Python would call a special method that a template stored."""

        def __init__(self, /, *args: Any, **values: Any) -> None:
            super().__init__()
            for name, value in dict(*args, **values).items():
                self[name] = value

        def __setitem__(self, name: str, value: Any) -> None:
            if str(name).startswith("_"):
                raise jinja2.exceptions.SecurityError(f"a namespace may not have the attribute {name!r}")
            super().__setitem__(name, value)

    def make_dict(*args: Any, **values: Any) -> dict[Any, Any]:
        """The class itself would lend a template its methods that change a dictionary."""
        return dict(*args, **values)

    vars(make_dict)["fromkeys"] = dict.fromkeys
    now = datetime.now()
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = tojson
    sandbox.globals.update(
        raise_exception=raise_exception,
        strftime_now=lambda format: now.strftime(format),
        dict=make_dict,
        namespace=Namespace,
    )
    return sandbox


def sources_in(files: dict[str, str], config: dict[str, Any]) -> dict[str, str]:
    """The templates by name. Files of their own take the place of those in tokenizer_config.json."""
    names = {path: os.path.basename(path).removesuffix(".jinja") for path in files if path.endswith(".jinja")}
    if names:
        return {name if "/" in path else "default": files[path] for path, name in names.items()}
    listed = config.get("chat_template") or {}
    if isinstance(listed, list):
        return {entry["name"]: entry["template"] for entry in listed}
    return {"default": listed} if isinstance(listed, str) else dict(listed)


def named_tokens(*configs: dict[str, Any]) -> dict[str, str]:
    """Such as bos_token. Later files count more."""
    merged = {key: value for config in configs for key, value in config.items() if key.endswith("_token")}
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in merged.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str)}


def field_in(record: dict[str, Any], key: str, kind: type) -> Any:
    """Tables often keep such a field as a string of JSON, since its keys vary."""
    value = record.get(key)
    with contextlib.suppress(ValueError):
        value = json.loads(value or "null") if isinstance(value, str) else value
    if value is None or isinstance(value, kind):
        return value
    raise Refusal(f'the field "{key}" is not a JSON {"list" if kind is list else "object"}; mend or remove the record')


def usual_spelling(role: str) -> str:
    return re.sub(r"\W", "", unicodedata.normalize("NFKC", role).casefold())


def messages_in(record: dict[str, Any]) -> list[Message]:
    if (listed := field_in(record, "messages", list)) is None:
        raise Refusal(f"the record has no list of messages; {FORM}")
    messages = []
    for number, given in enumerate(listed, 1):
        if not isinstance(given, dict) or not isinstance(given.get("role"), str):
            raise Refusal(f'message {number} has no "role"; {FORM}')
        if (role := given["role"]) not in ROLES and (usual := usual_spelling(role)) in ROLES:
            raise Refusal(f'message {number} has the role {role!r}, which a template would not know; write "{usual}"')
        # Parquet gives every message the keys of all, and a template would print the nulls.
        message = {key: value for key, value in given.items() if value is not None}
        if len(message) == 1 or not isinstance(message.get("content", ""), (str, list)):
            raise Refusal(f'message {number} has no text as its "content"; {FORM}')
        if len(message) > 2 or "content" not in message:
            reasoning = [message[key] for key in ("reasoning_content", "thinking", "reasoning") if key in message]
            if reasoning:
                message = {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
        messages.append(message)
    return messages


def variables_in(record: dict[str, Any]) -> dict[str, Any]:
    tools, more = field_in(record, "tools", list), field_in(record, "chat_template_kwargs", dict)
    return {"tools": tools or None, "documents": None, **(more or {})}


def check_calls_are_written(messages: list[Message], text: str) -> None:
    """A template that knows no tools would leave the assistant an empty turn to learn."""
    calls = [call for message in messages for call in field_in(message, "tool_calls", list) or []]
    for function in (call.get("function", call) for call in calls if isinstance(call, dict)):
        if isinstance(function, dict) and isinstance(name := function.get("name"), str) and name not in text:
            raise Refusal(
                f"the chat template does not write the call of {name!r}; take a template that knows tools, or "
                "remove the record"
            )


def shared_start(text: str, other: str) -> int:
    return len(other) if text.startswith(other) else len(os.path.commonprefix([text, other]))


class Turns:
    """Finds the assistant's turns for a template that does not mark them.

    A turn is what the model would have to write: from the end of the generation prompt through the end token.
    """

    def __init__(self, render: Render, special: list[str], stops: list[str]) -> None:
        self.header = ""  # The generation prompt, if it has a special token, and so is rarely in a message.
        self.last_end: str | None = None
        ends = set(stops)
        sample = [{"role": role, "content": MARK} for role in ["user", "assistant"] * 2]
        try:
            question, prompt = render(sample[:1], False), render(sample[:1], True)
            _, _, after_first, _, after_last = render(sample, False).split(MARK)
        except Exception:  # It may want other input, and will say so for a real chat.
            pass
        else:
            header = prompt[shared_start(prompt, question) :]
            if prompt.startswith(question) and any(token in header for token in special):
                self.header = header
            for text in after_first, after_last:
                found = [(text.find(token), -len(token), token) for token in special if token in text]
                self.last_end = min(found)[2] if found else None
                ends.update([self.last_end] if self.last_end else [])
        self.end = re.compile("|".join(map(re.escape, sorted(ends, key=len, reverse=True))) or "(?!)")

    def starts(self, render: Render, messages: list[Message], turns: list[int], text: str) -> Iterator[int]:
        # This takes no more rendering, which for each turn in turn would take time in the square of a chat's length.
        if self.header and text.count(self.header) == len(turns):
            at = 0
            for _ in turns:
                yield (at := text.index(self.header, at) + len(self.header))
            return
        for turn in turns:
            prompt = render(messages[:turn], True) if turn > 0 else MARK
            # Some templates write a turn otherwise once it is history. It then starts where its message first shows.
            if not text.startswith(prompt):
                other = {"role": "assistant", "content": MARK}
                prompt = render([*messages[:turn], other, *messages[turn + 1 :]], False)
            yield shared_start(text, prompt)

    def find(self, render: Render, messages: list[Message], text: str) -> Iterator[Span]:
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        starts = list(self.starts(render, messages, turns, text))
        for number, turn in enumerate(turns):
            start, limit = starts[number], starts[number + 1] if turn != turns[-1] else len(text)
            # A call of a tool may end in a token of its own, which the sample did not show.
            if "tool_calls" in messages[turn] and text.startswith(so_far := render(messages[: turn + 1], False)):
                limit = min(limit, len(so_far))
            # An end token that the message only spells does not end it.
            content = messages[turn].get("content")
            content = content.strip() if isinstance(content, str) else ""
            found = text.find(content, start, limit)
            end = self.end.search(text, found + len(content) if found >= 0 else start, limit)
            stop = end.end() if end else shared_start(text, render(messages[: turn + 1], False))
            if not start < stop <= limit:
                raise Refusal(
                    f"cannot tell where the chat template writes message {turn + 1}; put {{% generation %}} and "
                    "{% endgeneration %} around the assistant's turns in it"
                )
            yield start, stop


class Renderer:
    def __init__(self, setup: dict[str, Any]) -> None:
        self.setup = setup
        self.written = 0  # Characters, of the chat that is being rendered.
        self.marked: list[tuple[int, str]] = []
        files = setup["files"]
        config, older = (
            json.loads(files.get(name, "{}").lstrip("\ufeff"))
            for name in ("tokenizer_config.json", "special_tokens_map.json")
        )
        self.tokens = named_tokens(setup["tokens"], older, config)
        sources = sources_in(files, config)
        if "default" not in sources:
            raise Refusal(
                f"{setup['name']} has no chat template; name the tokenizer of a chat model, or put a "
                "chat_template.jinja beside its tokenizer.json"
            )
        sandbox = make_sandbox(lambda text: self.marked.append((self.written, text)))
        self.templates = {name: sandbox.from_string(sources[name]) for name in {"default", "tool_use"} & set(sources)}
        self.turns = {
            name: Turns(self.bound(name, variables_in({})), setup["special"], setup["stops"]) for name in self.templates
        }

    def bound(self, name: str, variables: dict[str, Any]) -> Render:
        def render(messages: list[Message], add_generation_prompt: bool) -> str:
            self.written, self.marked = 0, []
            pieces = []
            given = {**self.tokens, **variables, "messages": messages, "add_generation_prompt": add_generation_prompt}
            for piece in self.templates[name].generate(given):
                pieces.append(piece)
                self.written += len(piece)
            return "".join(pieces)

        return render

    def marked_spans(self, text: str) -> Iterator[Span]:
        end = 0
        for written, piece in self.marked:
            # Within a macro, the text before it has not been written yet.
            start = text.find(piece, max(written, end))
            if start < 0:
                raise Refusal("the chat template changes the text of a {% generation %} block; move that outwards")
            yield start, (end := start + len(piece))

    def pieces(self, line: bytes) -> list[str]:
        record = json.loads(line)
        messages, variables = messages_in(record), variables_in(record)
        if self.setup["prompts"] and not messages:
            raise Refusal(f"the record has no message; {FORM}")
        if not self.setup["prompts"] and not any(message["role"] == "assistant" for message in messages):
            return []
        name = "tool_use" if variables["tools"] and "tool_use" in self.templates else "default"
        render = self.bound(name, variables)
        text = render(messages, self.setup["prompts"])
        text.encode()  # Refuses half of a surrogate pair.
        if self.setup["prompts"]:
            return [text]
        check_calls_are_written(messages, text)
        spans = self.marked_spans(text) if self.marked else self.turns[name].find(render, messages, text)
        cuts = [0, *(cut for span in spans for cut in span), len(text)]
        return [text[cuts[i] : cuts[i + 1]] for i in range(len(cuts) - 1)]


class TooSlow(BaseException):
    """Nothing but guarded() may catch it."""


def give_up(*_: object) -> NoReturn:
    raise TooSlow


def guarded(work: Callable[[Any], Any], given: Any, way_out: str) -> Any:
    """A template is a program, and may fail in any way, or never end."""
    signal.setitimer(signal.ITIMER_VIRTUAL, MOST_SECONDS)
    try:
        return work(given)
    except Refusal as error:
        return {"error": str(error)}
    except TooSlow:
        return {"error": f"the chat template has not ended after {MOST_SECONDS} s; {way_out}"}
    except Exception as error:
        line = f" in its line {error.lineno}" if hasattr(error, "lineno") and hasattr(error, "source") else ""
        reason = "".join(letter if letter.isprintable() else " " for letter in str(error)[:300])
        return {"error": f"the chat template fails{line} ({type(error).__name__}: {reason}); {way_out}"}
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def main() -> None:
    for number in signal.SIGINT, signal.SIGPIPE:
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGVTALRM, give_up)
    setup = json.loads(sys.stdin.buffer.readline())
    renderer = guarded(Renderer, setup, f"mend it, in the files of {setup['name']}")
    if isinstance(renderer, dict):
        return reply(renderer)
    reply([renderer.turns["default"].last_end])
    lines: list[bytes] = []
    for line in sys.stdin.buffer:
        if line != b"\n":
            lines.append(line)
            continue
        results = []
        for record in lines:
            results.append(guarded(renderer.pieces, record, "mend or remove the record"))
            if isinstance(results[-1], dict):
                break
        reply(results)
        lines.clear()


if __name__ == "__main__":
    main()
