"""A final answer as text, without the markup and the words around it."""

import re

from skerry.answers.final import MAX_LINE, Answer

WRAPPERS = ("**", "__", "`", "$$", "$", '"', "*", "_")
WRAPPED_IN_LATEX = re.compile(r"\\\((.*)\\\)|\\\[(.*)\\\]|\\(?:text\w*|mathrm|mathbf|boxed)\{([^{}]*)\}", re.DOTALL)
DOUBT = re.compile(r"\b(?:or|not|no|nor|never|if|either|neither|maybe|perhaps|doubt|wrong|unless)\b|n't|\?", re.I)
COPULA = re.compile(r"(?:\b(?:is|are|was|were|equals|be)|\b[Ii]t's):? ")


def spellings(answer: Answer) -> list[str]:
    """The ways to read one answer as text: as it was written first, then with less and less markup."""
    written = [answer.text, answer.paragraph] if answer.is_marked else [predicate(answer.text)]
    return list(dict.fromkeys(spelling for text in written if text for spelling in unwrapped(text)))


def predicate(sentence: str) -> str:
    """The X of "It is X." Empty if the sentence has another form, or hedges."""
    copulas = list(COPULA.finditer(sentence))
    if len(copulas) != 1 or DOUBT.search(sentence, 0, copulas[0].start()):
        return ""
    return sentence[copulas[0].end() :]


def unwrapped(text: str) -> list[str]:
    """The text, and what is left as each full stop, emphasis or math delimiter around it is taken off."""
    layers = [text.strip()]
    while len(layers) < 8 and len(text) <= MAX_LINE and (inner := _unwrap(layers[-1])):
        layers.append(inner.strip())
    return layers


def _unwrap(text: str) -> str | None:
    if text.endswith(".") and not text.endswith(".."):
        return text[:-1]
    for wrapper in WRAPPERS:
        if text.startswith(wrapper) and text.endswith(wrapper):
            return text[len(wrapper) : -len(wrapper)]
    if text.count("**") == 1:  # the other half is before the label, as in "**Answer: 4**"
        return text.removesuffix("**").removeprefix("**") if "**" in (text[:2], text[-2:]) else None
    latex = WRAPPED_IN_LATEX.fullmatch(text)
    return latex[latex.lastindex or 0] if latex else None
