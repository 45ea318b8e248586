"""One spelling for mathematics, whether it was written in LaTeX, in Unicode or in plain text."""

import re

SYMBOLS = str.maketrans(
    {
        "\N{MINUS SIGN}": "-",
        "\N{EN DASH}": "-",
        "\N{MULTIPLICATION SIGN}": r"\times ",
        "\N{RIGHT SINGLE QUOTATION MARK}": "'",
        "\N{UNION}": r"\cup ",
        "\N{IDEOGRAPHIC FULL STOP}": ".",
        "·": r"\cdot ",
        "÷": "/",
        "π": r"\pi ",
        "θ": r"\theta ",
        "∞": r"\infty ",
        "∅": r"\emptyset ",
        "∈": r"\in ",
        "±": r"\pm ",
        "≤": r"\le ",
        "≥": r"\ge ",
        "≠": r"\ne ",
        "≈": r"\approx ",
        "√": " sqrt",
        "°": r"^\circ ",
        "²": "^2",
        "³": "^3",
        "½": r"\frac{1}{2}",
        "¼": r"\frac{1}{4}",
        "¾": r"\frac{3}{4}",
        "~": " ",
        **{chr(ord(narrow) + 0xFEE0): narrow for narrow in "0123456789.,+-=()%"},  # their full-width forms
    }
)
FUNCTIONS = "sqrt|pi|arcsin|arccos|arctan|sin|cos|tan|cot|csc|log|ln|exp"
GROUP = r"\{((?:[^{}]|\{[^{}]*\})*)\}"
# In order: a rule may rely on those before it.
REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        # Markup and spacing
        (r"<<[^<>]*>>", ""),  # GSM8K's calculator notes
        (r"(?<=\d)(?:,\\! ?|(?:\\text)?\{,\}|\\,)(?=\d{3}(?!\d))", ""),
        (r"(?<=[\w)])\*\*(?=\d|\(?-\d)", "^"),
        (r"\*\*|__|`|\"|\\?\$|[€£¥₹]|\\!|(?<!\\)\\[()\[\]]", ""),
        (r"^[*_<](.*)[*_>](\.?)$", r"\1\2"),
        (r"\\(?:begin|end)\{(?:align|aligned|equation)\*?\}|(?:\\\\\s*)?& ?(?==)", ""),
        (r"(?<=\d)-(?=[a-z]{4,}\b)(?!sqrt)", " "),  # as in "an 18-inch board"
        (r"\\(?:left|right|[Bb]igg?[lr]?|displaystyle)(?![A-Za-z])\.?", ""),
        (r"(?<!\\)\\[ ,;:]|\\q?quad", " "),
        (r"\^\{?\\(?:text|mathrm)\{(?:st|nd|rd|th)\}\}?|\^\{(?:st|nd|rd|th)\}|(?<=\d)(?:st|nd|rd|th)\b", ""),
        (r"(?<=\d)\\text\{(?:st|nd|rd|th)\b", r"\\text{"),
        (r"\\operatorname\{(\w+)\}", r"\\\1 "),
        *[(rf"\\(?:text(?:bf|it|rm|normal|sf|tt)?|math(?:rm|bf|it)|mbox|boxed) ?{GROUP}", r" \1 ")] * 2,
        (r"\s+", " "),
        (r" \^", "^"),
        # Other names for the same thing
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\[dt]binom", r"\\binom"),
        (r"\\([lg]e|ne)q(?:slant)?", r"\\\1"),
        (r"<=", r"\\le "),
        (r">=", r"\\ge "),
        (r"\\varnothing|\\\{ ?\\\}|\b(?:[Tt]he )?empty set\b", r"\\emptyset"),
        (r"\\mathbb ?\{?R\}?(?!\^)|\b[Aa]ll real(?: number)?s\b", r"(-\\infty,\\infty)"),
        (r"\\\{ ?[a-z] ?(?:\\mid|\||:)([^{}]*)\\\}", r"\1"),  # a set by its condition
        (r"\\langle", "("),
        (r"\\rangle", ")"),
        (r"\\lbrace", r"\\{"),
        (r"\\rbrace", r"\\}"),
        (r"\\(begin|end)\{[bp]?matrix\}", r"\\\1{pmatrix}"),
        (r"(?<![A-Za-z\\])(?:[Ii]nfinity|inf|oo)\b", r"\\infty"),
        (r"(?<=[)\]]) ?U ?(?=[(\[])", r"\\cup "),
        (r"\^ ?(?:\\circ|\{ ?\\circ ?\})|\\degree", "°"),
        (r"\\%| ?\b(?:percent|per cent)\b", "%"),
        (r"\b([AaPp])\. ?[Mm]\b\.?", r"\1m"),
        (rf"(?<![A-Za-z\\])({FUNCTIONS})(?![A-Za-z])", r"\\\1"),
        (r"\\sqrt ?\(((?:[^()]|\([^()]*\))*)\)", r"\\sqrt{\1}"),
        (r"\\sqrt ?(\d+|[a-z])", r"\\sqrt{\1}"),
        (r"\\frac ?(\w|\\pi)", r"\\frac{\1}"),
        (r"(\\frac\{[^{}]*\}) ?(\w|\\pi)", r"\1{\2}"),
        (r"\^(-\d+)", r"^{\1}"),
        # Numbers
        (r"\b(?:[Nn]egative|[Mm]inus) (?=[\d\\])", "-"),
        (r"(?<![\w.}])\.(?=\d)", "0."),
        (r"(?<![\w.^])(\d{1,3})((?: \d{3})+)(?![\d/])", lambda digits: digits[0].replace(" ", "")),
        (r"(?<![\w.^/])(\d+) (?:and )?(\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
        (r"(?<=\d) dozen\b", r"\\cdot 12"),
        (r"(?<=\d) and a half\b", ".5"),
    ]
]
THOUSANDS = re.compile(r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!\d|,\d)")
BRACKETED_LIST = re.compile(r"((?:[(\[]|\\\{)[-\d,. ]*(?:[)\]]|\\\}))")
OPENERS, CLOSERS = "([{", ")]}"


def normalise(text: str) -> str:
    """Its time grows with the square of the text's length, so callers keep that short."""
    text = text.translate(SYMBOLS).strip()
    for pattern, replacement in REWRITES:
        text = pattern.sub(replacement, text)  # type: ignore[call-overload]
    # In "(1,234)" the comma parts two numbers. Such lists are at the odd places.
    parts = BRACKETED_LIST.split(text)
    parts[::2] = [THOUSANDS.sub(lambda number: number[0].replace(",", ""), part) for part in parts[::2]]
    return " ".join("".join(parts).split()).removesuffix(".").strip()


def split(text: str, separator: str) -> list[str]:
    """The parts between matches of the pattern `separator` that are in no bracket."""
    parts, depth, start = [], 0, 0
    for token in re.finditer(rf"(?P<separator>{separator})|[(\[{{}}\])]", text):
        if not token["separator"]:
            depth += 1 if token[0] in OPENERS else -1
        elif depth <= 0:
            parts.append(text[start : token.start()].strip())
            start = token.end()
    return [*parts, text[start:].strip()]


def unbracket(text: str) -> tuple[str, str]:
    """The pair of brackets around the whole text, such as "[)" or none, and what they hold."""
    bare = re.sub(r"^\\(?=\{)|\\(?=\}$)", "", text)
    if len(bare) < 2 or bare[0] not in OPENERS or bare[-1] not in CLOSERS:
        return "", text
    depth = 0
    for character in bare[:-1]:
        depth += (character in OPENERS) - (character in CLOSERS)
        if depth == 0:
            return "", text
    return bare[0] + bare[-1], bare[1:-1].strip()
