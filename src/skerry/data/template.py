"""`data.template`. It is Jinja, because single braces belong to the LaTeX in many a prompt."""

from typing import Any

import jinja2
from jinja2 import meta
from jinja2.sandbox import SandboxedEnvironment

from skerry.data.columns import Unreadable
from skerry.data.rows import Row
from skerry.errors import UsageError


class PromptTemplate:
    """Makes a prompt of a row. `names` are the columns that it uses."""

    def __init__(self, text: str) -> None:
        jinja = SandboxedEnvironment(undefined=jinja2.StrictUndefined, keep_trailing_newline=True, finalize=_as_text)
        try:
            self.names = meta.find_undeclared_variables(jinja.parse(text))
            self._template = jinja.from_string(text)
        except jinja2.TemplateError as error:
            raise UsageError(f"data.template is not valid Jinja: {error}.") from None
        if not self.names:
            raise UsageError(
                "data.template names no column, so all prompts would be the same. Write one as {{ name }}."
            )

    def fill(self, row: Row) -> str:
        try:
            return self._template.render(row)
        except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError) as error:
            raise Unreadable(f"data.template: {error}.") from None


def _as_text(value: Any) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], dict) and "role" in value[0]:
        raise ValueError("it makes text, and cannot hold a list of messages")
    return "" if value is None else value
