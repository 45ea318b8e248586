"""Chat templates in four styles, each with tools."""

from typing import NamedTuple

TOOLS = "{% for t in tools or [] %}Tool: {{ t.function | tojson }} {% endfor %}"
TAGGED = "{% for c in m.tool_calls or [] %}"
TAGGED += "{{ '<tool_call>\\n' }}{{ c.function | tojson }}{{ '\\n</tool_call>' }}{% endfor %}"


class Style(NamedTuple):
    template: str
    end: str
    call: str  # how the template writes a call, with %s for the name and the arguments


def _chatml(content):
    return (
        "{% if messages[0].role != 'system' %}<|im_start|>system\nBe brief.<|im_end|>\n{% endif %}"
        "{% if tools %}<|im_start|>system\n" + TOOLS + "<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n" + content + TAGGED + "<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


HERMES = '<tool_call>\n{"name": "%s", "arguments": %s}\n</tool_call>'
STYLES = {
    "chatml": Style(_chatml("{{ m.content }}"), "<|im_end|>", HERMES),
    "thinking": Style(_chatml("{{ m.content.split('</think>')[-1] }}"), "<|im_end|>", HERMES),
    "llama3": Style(
        "{{ bos_token }}<|start_header_id|>system<|end_header_id|>\n\n" + TOOLS + "<|eot_id|>"
        "{% for m in messages %}<|start_header_id|>{{ 'ipython' if m.role == 'tool' else m.role }}<|end_header_id|>\n\n"
        "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
        "{{ {'name': f.name, 'parameters': f.arguments} | tojson }}{% else %}{{ m.content | trim }}{% endif %}"
        "<|eot_id|>{% endfor %}"
        "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}",
        "<|eot_id|>",
        '{"name": "%s", "parameters": %s}',
    ),
    "gemma": Style(
        "{{ bos_token }}{% for m in messages %}<start_of_turn>{{ 'model' if m.role == 'assistant' else 'user' }}\n"
        "{% if loop.first %}" + TOOLS + "{% endif %}{{ m.content | trim }}" + TAGGED + "<end_of_turn>\n{% endfor %}"
        "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}",
        "<end_of_turn>",
        HERMES,
    ),
}
SPECIAL = ["<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
SPECIAL += ["<start_of_turn>", "<end_of_turn>"]
# For the tiny models, whose tokenizer has only its own special tokens.
TINY_TOOLS = STYLES["chatml"].template.replace("<|im_start|>", "<|start|>").replace("<|im_end|>", "<|end|>")
