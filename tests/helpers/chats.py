"""Tiny chat models that call tools, in each format."""

from timelane.text import Generator

from .text_models import END, byte_tokenizer, tiny_generator

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Oslo", "Köln"]}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}
_MESSAGES = "{% for m in messages %}{{ m.role }}:{{ m.content }}"
_CALLS = "{% for c in m.tool_calls %}CALL{% endfor %}{% endfor %}{{ tools | tojson if tools }}"
_END = "{{ '!' if messages[-1].role == 'tool' else '?' }}"
TEMPLATES = {
    "qwen": _MESSAGES + _CALLS.replace("CALL", "<tool_call>{{ c.function | tojson }}") + _END,
    "llama": "{# ipython #}"
    + _MESSAGES
    + _CALLS.replace("CALL", '"parameters": {{ c.function.arguments | tojson }}')
    + _END,
    "smollm2": _MESSAGES + "{% endfor %}" + _END,
}
_OSLO = '{"name": "weather", "arguments": {"city": "Oslo"}}'
CALLS = {
    "qwen": f"<tool_call>\n{_OSLO}\n</tool_call>",
    "llama": _OSLO.replace("arguments", "parameters"),
    "smollm2": f"<tool_call>[{_OSLO}]</tool_call>",
}
TAGS = {"<tool_call>": 254, "</tool_call>": 255}
"""In place of two bytes that UTF-8 never has."""


def scripted(folder, template, first, device=None, tags=None):
    """It would like to answer a user with `first`, and a tool with "Cold".

    With `tags`, which says whether they are special, the tags of a call are tokens.
    """
    tokenizer, biases, first = byte_tokenizer(wraps=False), [], first.encode()
    for tag, token in TAGS.items() if tags is not None else ():
        del tokenizer["model"]["vocab"][chr(token)]
        tokenizer["model"]["vocab"][tag] = token
        added = {"id": token, "content": tag, "special": tags}
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | added)
        first = first.replace(tag.encode(), bytes([token]))
    for script in ([*b"?", *first, END], [*b"!Cold", END]):
        biases += [[script[:end], 50.0] for end in range(2, len(script) + 1)]
    files = {
        "tokenizer.json": tokenizer,
        "chat_template.jinja": template,
        "generation_config.json": {"eos_token_id": END, "sequence_bias": biases},
    }
    return Generator(tiny_generator(folder, files), device=device)
