"""Chat templates with the habits of real ones."""

_MESSAGE = (
    "<|{{ m.role }}|>\n{{ CONTENT }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}<|end|>\n{{ '' }}"
)
_FRAME = (
    "{% if tools %}<|system|>{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}MESSAGE{% endfor %}{% if add_generation_prompt %}<|assistant|>\n{{ '' }}{% endif %}"
)
NEWLINES = _FRAME.replace("MESSAGE", _MESSAGE.replace("CONTENT", "m.content"))
"""Writes a line end after each end-of-turn token, and renders tools."""
FORGETFUL = _FRAME.replace(
    "MESSAGE", _MESSAGE.replace("CONTENT", "m.content if loop.last else m.content.split('</think>')[-1]")
)
"""Drops the reasoning of earlier turns."""
CALLING = NEWLINES.replace("call>", "tool_call>")
"""Writes tool calls in a syntax that is read."""
MOVING = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'assistant' %}{{ m.content }}<|end|>{% else %}[Q]"
    "{{ messages[0].content if loop.last and m.role == 'user' and messages[0].role == 'system' }}{{ m.content }}[/Q]"
    "{% endif %}{% endfor %}"
)
"""Writes the system prompt into the last message if that is the user's, as Mistral v0.3's and Nemo's templates do."""
