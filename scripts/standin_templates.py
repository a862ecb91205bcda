"""Chat templates that write tools, calls and thinking in the ways that published ones do."""

_LOOP = "{% for message in messages %}"
_END = "<eos>\n{% endfor %}"

# Calls and thinking are fields of a message. Earlier turns lose their thinking, and the switch writes into the reply.
TAGGED = (
    "<bos>{% if tools %}<turn>tools\n{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}<eos>\n{% endif %}"
    "{% set last = namespace(user=0) %}" + _LOOP + "{% if message.role == 'user' %}{% set last.user = loop.index %}"
    "{% endif %}{% endfor %}" + _LOOP + "<turn>{{ message.role }}\n"
    "{% if message.reasoning_content and loop.index > last.user %}<think>{{ message.reasoning_content }}</think>"
    "{% endif %}{{ message.content }}{% for call in message.tool_calls %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}" + _END + "{% if add_generation_prompt %}"
    "<turn>assistant\n{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
# It writes no calls by itself, lists the tools as one, and tells the date.
LISTED = (
    "<bos><turn>system\n{{ strftime_now('%d %B %Y') }}{% if messages[0].role == 'system' %} {{ messages[0].content }}"
    "{% endif %}{% if tools %}\nStart calls with <|tool_call|>: {{ tools | tojson(indent=4) }}{% endif %}<eos>\n"
    "{% for message in messages if message.role != 'system' %}<turn>{{ message.role }}\n{{ message.content }}"
    + _END + "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)  # fmt: skip
# A call is bare JSON, a result is quoted, and tools are in Python's notation.
BARE = (
    "<bos>{% for tool in tools or [] %}{{ tool }}; {% endfor %}" + _LOOP + "<turn>{{ message.role }}\n"
    "{% if message.tool_calls %}{% set call = message.tool_calls[0].function %}"
    "{{ {'name': call.name, 'parameters': call.arguments} | tojson }}{% elif message.role == 'tool' %}"
    "{{ message.content | tojson }}{% else %}{{ message.content }}{% endif %}" + _END
    + "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)  # fmt: skip
# Every reply starts inside its thinking.
OPENED = (
    "<bos>" + _LOOP + "<turn>{{ message.role }}\n{{ message.content.split('</think>')[-1] }}" + _END
    + "{% if add_generation_prompt %}<turn>assistant\n<think>\n{% endif %}"
)  # fmt: skip
# It names the tool in each result, which no fixed piece can.
NAMING = TAGGED.replace("<turn>{{ message.role }}", "<turn>{{ message.role }} {{ message.name }}")
