"""The score in a judge's verdict."""

import re

from skerry.answers.thinking import after_thinking

TOP = 10
WINDOW = 4000  # characters at the end of a verdict in which its score is looked for

MARKUP = re.compile(r"[*`$#]|__|\\(?:boxed|text\w*)|\\[()\[\]]|[{}]|</?(?:answer|score)>|\[\[|\]\]")
RANGE = r"(?-x:(?:from |on a scale (?:of|from) )?0 ?(?:-|\N{EN DASH}|to) ?10|(?:out of |/ ?)10)"
# It starts a line or a sentence, so that "max score: 10" and a score that is quoted from the work do not count.
LABEL = re.compile(
    rf"""(?:^|[.!?;]\ |,\ (?="))[-\ >]{{0,8}}(?:(?:so|thus|therefore),?\ )?(?:(?:my|the|final|overall|total)\ ){{0,2}}
    (?:score|"score")(?:,?\ ?[(\[]?{RANGE}[)\]]?)?(?:\ ?[:=]|\ is:?|\ -(?=\ )|(?=\s+\d))\s{{0,8}}
    | \b(?:give|gets|assign|award)\w*\ (?:\w+\ ){{0,2}}a\ score\ of\ (?=[\d./\ ]*(?:out\ of\ 10\.?)?\Z)""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
SCORE = re.compile(r'"?(?P<score>\d+(?:\.\d+)?)(?: ?(?:/|\(?out of) ?(?P<top>\d+(?:\.\d+)?))?')
SAYS_MORE = re.compile(r"\w|,\d| ?%| ?(?:-|\N{EN DASH}|to|or|,|/) ?\d+(?! ?[a-z\d])| ?\(max\D{0,16}(?!10\b)\d")


def read_score(verdict: str) -> float | None:
    """The last score after the judge's thinking, from 0 to 10. None if there is none, or it is unclear."""
    text = MARKUP.sub("", (after_thinking(verdict) or "")[-WINDOW:]).strip()
    labels = list(LABEL.finditer(text))
    stated = SCORE.match(text, labels[-1].end()) if labels else SCORE.fullmatch(text.removesuffix("."))
    if not stated or SAYS_MORE.match(text, stated.end()) or float(stated["top"] or TOP) != TOP:
        return None
    score = float(stated["score"])
    return score if score <= TOP else None
