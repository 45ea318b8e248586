"""`math` on the answers that competitions have, in every form in which a model gives one."""

from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skerry.agents.graders import BUILT_IN
from skerry.workers.functions import resolve

math = resolve("math", "agent.reward", BUILT_IN)

FORMS = [
    r"So we get $\boxed{@}$.",
    "\\[\n\\boxed{@}\n\\]\nThat took 3 steps.",
    "<answer>@</answer>",
    "<answer>\n$@$\n</answer>",
    "#### @",
    "Answer: @",
    "**Answer:** $@$",
    "**Final answer: @**",
    "### Final Answer\n\n$$\n@\n$$",
    r"Therefore, the answer is \(@\). I hope this helps!",
    "The final answer is **@**.",
    "It is @.",
    "So the value we want is $@$.",
]
WORKING = "First, 2 + 2 = 4, and $x^2 = 9$ gives 3 more.\n"

# The gold answer; then "==" and other right spellings; then "!=" and near misses. Bars part the spellings.
CASES = r"""
204 == 204.0 | x = 204 | 204 \text{ ways} | 2 \cdot 102 != 205 | -204 | 2040 | 204.5 | 204x | 204! | 204^2 | 2 04
025 == 25 | ２５ | 5^2 != 250 | 25 or 26 | 24, 25 | 25 \text{ or more} | 25\pi | 25i | 25 million | 25 squared
6 == 2(3) | six | 3! | \binom{4}{2} != 2(4) | 2 3 | 2 4 | \pm 6 | x > 6 | 6 to 7 | 3\sqrt{9} | not 6
-50 == −50 | - 50 | negative 50 != 50 | -5
0 == 0.0 | -0 != 10^{-20} | 0.0000001 | \emptyset
10,\!000 == 10000 | 10,000 | 10{,}000 | 10\,000 | 10^4 | 1e4 | 10 thousand != 10 | 1000 | 10,001
11,\! 111,\! 100 == 11111100 != 11 | 100
120,240 == 120240 | 120, 240 != 120
\text{June 20} == June 20th != July 20 | June 21
5 \text{ miles east} == 5 miles east | 5 != 5 miles west | 5 km east
3 red and 4 blue == 3 \text{ red and } 4 \text{ blue} != 4 red and 3 blue | 3 red and 5 blue | 3
a = 2, b = 3 == b = 3, a = 2 | (2, 3) | (a, b) = (2, 3) != a = 3, b = 2 | 3, 2
\mathbb{R} == (-\infty, \infty) | all real numbers != (0, \infty)
\$18.90 == 18.9 | \$18.90 | 18.90 dollars != 18 | 18.09 | 1890
\$32,\!348 == 32348 | \$32,348 != 32 | 348
.0000672 == 6.72 \times 10^{-5} | 0.0000672 != 0.0000671 | 6.72 \times 10^{-6} | 0
2^{-100} == \frac{1}{2^{100}} != 2^{-99} | 0
2^{100}+1 == 1 + 4^{50} != 2^{100}
\frac{14}{3} == \dfrac{14}{3} | 14/3 | 4\frac{2}{3} | 4 2/3 | 4.666667 | 4.\overline{6} != \frac{3}{14} | 14 | 3 | 4.67
\frac 59 == \frac{5}{9} | \tfrac59 | \frac{10}{18} != \frac95 | 59
-\dfrac{1}{2} == -0.5 | \frac{-1}{2} | -1/2 | -.5 | -1/2 or -0.5 != \frac12 | -2
137 \frac{1}{2} == 137.5 | \frac{275}{2} | 137 1/2 != 68.5 | 137
2\sqrt{3} == \sqrt{12} | 2\sqrt3 | 2 sqrt(3) | 2√3 | 2*sqrt(3) | 2\sqrt{3} \approx 3.46 != 2 | 3 | 3\sqrt{2} | 3.46
\frac{\sqrt{3}}{3} == \frac{1}{\sqrt3} | \sqrt{3}/3 != \frac{\sqrt{3}}{2} | \sqrt{3}
\sqrt[3]{2} == 2^{1/3} | 2^(1/3) != \sqrt{2} | 2
11\sqrt2+1 == 1 + 11\sqrt{2} != 11\sqrt{2} - 1 | 1
\pi == π | pi != 3.14 | 2\pi
\frac{3\pi}{4} == \frac34\pi | 3\pi/4 | 0.75\pi != \frac{3}{4} | \frac{4\pi}{3}
36\pi \text{ cm}^3 == 36\pi | 36 \pi cubic centimeters != 36 | 36\pi \text{ cm}^2
90^\circ == 90 | 90^{\circ} | 90° | 90 degrees | 90 \text{ degrees} != 9 | 180^\circ | 90 radians
76^\circ, 104^\circ == 104, 76 != 76 | 76, 105
10\% == 10 | 10% | 10 percent | 0.1 | \frac{1}{10} != 1\% | 100 | 0.1\%
33\frac{1}{3}\% == \frac{100}{3}\% | \frac13 != 33\%
5.4 \text{ cents} == 5.4 | 5.4 cents != 5.4 dollars | 54
864 \mbox{ inches}^2 == 864 | 864 square inches != 864 \text{ feet}^2 | 864^2
15\mbox{ cm}^2 == 15 | 15 cm² | 15cm^2 != 15 m^2 | 225
60 km/h == 60 | 60 \text{ km/h} != 60 mph | 6
2 hours 30 minutes == 2 hours and 30 minutes != 2 hours 45 minutes | 2 hours
\text{Evelyn} == Evelyn | evelyn | \textbf{Evelyn} != Carla | Evelyn or Carla | not Evelyn | nylevE
on == On | \text{on} != no | upon
\text{east} == East != north east | seat | west
\text{no solution} == No solution != solution | 0
\text{ellipse} == an ellipse != circle
\text{(C)} == C | (C) | \textbf{(C)} | \textbf{(C) } 12 | C. 12 | option C != D | (B) | C or D | (C), (D)
E == (E) | \text{E} != A | e^2
\textbf{(B)}\ 12 == B | 12 | (B) 12 != A | 13
12 == \textbf{(B)}\ 12 | 12^{\text{th}} | 12th | 12\text{th grade} != 13th | 1.2
\left( 3, \frac{\pi}{2} \right) == (3, \pi/2) | (r, \theta) = (3, \frac{\pi}{2}) != (\frac{\pi}{2}, 3) | 3 | [3, \pi/2]
(1,-16,-4,43) == (1, -16, -4, 43) | 1, -16, -4, 43 != (1,-4,-16,43) | (1,-16,-4) | \{1,-16,-4,43\}
(1,234) == (1, 234) | x = 1, y = 234 | y = 234, x = 1 != 1234 | (234, 1) | y = 1, x = 234
(3,4] == \left(3, 4\right] | 3 < x \le 4 | x \in (3, 4] != [3,4] | (3,4) | [3,4) | 3 < x < 4
x \in [-2,7] == [-2, 7] | -2 \le x \le 7 != (-2, 7) | [-2, 8]
(-\infty, 0] == (-∞, 0] | (-inf, 0] | x \leq 0 | x <= 0 != (-\infty, 0) | [0, \infty) | x < 0
(2,12) \cup (12,102) == (12, 102) \cup (2, 12) | (2, 12) U (12, 102) != (2, 102) | (2,12) \cup (12,103)
(-\infty, 2) \cup (3, \infty) == (-\infty,2)\cup(3,+\infty) | x < 2 or x > 3 != (2, 3) | (-\infty, 2] \cup (3, \infty)
x \ge 5 == 5 \le x | [5, \infty) != x > 5 | 5 | x \le 5
\{1, 2, 3\} == \{3, 2, 1\} | 1, 2, 3 | {1,2,3} | 1, 2, and 3 != \{1, 2\} | \{1, 2, 3, 4\} | 3
1,-2 == -2, 1 | 1 \text{ and } -2 | x = 1 or x = -2 | \{1, -2\} != 1 | -2 | 1, 2 | 1, -2, 3
1 \pm \sqrt{19} == 1+\sqrt{19}, 1-\sqrt{19} | x = 1 ± √19 != 1 + \sqrt{19} | -1 \pm \sqrt{19}
\{1\pm\sqrt{5},-2\} == -2, 1 - \sqrt5, 1 + \sqrt5 != -2, 1 + \sqrt5
(1,2), (3,4) == (3, 4) and (1, 2) != (2,1), (3,4) | (1,2)
\emptyset == \varnothing | \{\} | the empty set != 0 | \{0\}
\infty == +\infty | infinity != -\infty
6 - 5i == -5i + 6 | 6-5\mathrm{i} != 6 + 5i | 6 | 5 - 6i
2i == (1+i)^2 != 2 | -2i
x^3+3x-6 == -6 + 3x + x^3 | x**3 + 3*x - 6 | f(x) = x^3 + 3x - 6 != x^3+3x+6 | y^3+3y-6 | 6
(a+5)(b+2) == ab + 2a + 5b + 10 | (b+2)(a+5) != (a+2)(b+5)
\frac{11+9a}{20} == \frac{9a+11}{20} | 0.45a + 0.55 != \frac{9+11a}{20}
p - q == -q + p != q - p | p
xy == yx | x \cdot y != x + y
n == n != m | 2n
3R^2 == R^2 \cdot 3 != 3r^2 | 3R
\cot x == \frac{\cos x}{\sin x} | cot(x) != \tan x
\log_2 3 == \frac{\ln 3}{\ln 2} != \log_3 2
e^2 == e^{2} | \mathrm{e}^2 != 2e
x=5 == 5 | x = 5.0 | 5 = x != y = 5 | x = 6
y = 2x + 3 == 2x - y + 3 = 0 | y = 3 + 2x | 2x + 3 != y = 2x - 3 | 3
5x - 7y + 11z + 4 = 0 == -5x + 7y - 11z = 4 != 5x - 7y + 11z - 4 = 0 | 0
52_8 == 52_{8} | 52 != 52_9 | 42_8 | 53_8
4210_{5} == 4210_5 | (4210)_5 != 4210_6
\text{4:30 p.m.} == 4:30 PM | 4:30 \text{ p.m.} | 4:30 | 04:30pm != 4:30 a.m. | 2:15 p.m. | 4:31
3:4 == 3 : 4 | \frac34 != 4:3
\begin{pmatrix} -1/3 \\ 2 \end{pmatrix} == \begin{bmatrix} -\frac13 \\ 2 \end{bmatrix} | (-1/3, 2) != (2, -1/3)
\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix} == \begin{pmatrix}1&2\\3&4.0\\\end{pmatrix} != \begin{pmatrix}1&3\\2&4\end{pmatrix}
"""  # noqa: E501, RUF001


def in_form(form, answer):
    return WORKING + form.replace("@", answer)


@pytest.mark.parametrize("case", CASES.strip().splitlines(), ids=lambda case: case.partition(" == ")[0])
def test_competition_answers_are_paid_in_every_form_and_near_misses_in_none(case):
    gold, _, spellings = case.partition(" == ")
    right, wrong = (side.split(" | ") for side in spellings.split(" != "))
    expected = dict.fromkeys([gold, *right], 1) | dict.fromkeys(wrong, 0)
    misjudged = [
        form.replace("@", answer)
        for answer, reward in expected.items()
        for form in FORMS
        if math(in_form(form, answer), gold) != reward
    ]
    assert misjudged == [], misjudged


def fraction(number):
    return rf"{'-' * (number < 0)}\frac{{{abs(number.numerator)}}}{{{number.denominator}}}"


def two(values):
    return st.lists(values, min_size=2, max_size=2, unique=True)


INTEGERS = st.integers(-999, 999)
WORDS = ["on", "no", "yes", "even", "odd", "east", "seat", "Monday", "circle", "listen", "silent"]
DIFFERENT_ANSWERS = st.one_of(
    two(st.builds(Fraction, INTEGERS, st.integers(2, 99)).map(fraction)),
    two(st.builds(r"{}\sqrt{{{}}}".format, st.integers(2, 9), st.sampled_from([2, 3, 5, 6, 7]))),
    two(st.lists(INTEGERS, min_size=2, max_size=4).map(lambda numbers: f"({','.join(map(str, numbers))})")),
    two(st.builds("{}{}, {}{}".format, st.sampled_from("(["), st.integers(-3, 0), st.integers(1, 3), st.just("]"))),
    two(st.builds(r"{} \text{{ {}}}".format, st.integers(1, 4), st.sampled_from(["cm", "m", "kg", "hours"]))),
    two(st.sampled_from(WORDS)),
)
THINKING = ["", "<think>\n@\n</think>\n\n", "@\n</think>\n\n", "analysis@assistantfinal"]


@settings(derandomize=True, max_examples=400, deadline=None)
@given(DIFFERENT_ANSWERS, st.sampled_from(FORMS), st.sampled_from(THINKING), st.sampled_from(FORMS))
def test_only_the_last_answer_after_the_thinking_is_paid(answers, form, thinking, form_in_thinking):
    final, other = answers
    reply = thinking.replace("@", in_form(form_in_thinking, other)) + in_form(form, final)
    assert (math(reply, final), math(reply, other)) == (1, 0)


def test_a_huge_power_is_given_up_on_in_any_thread(monkeypatch, request):
    from skerry.answers import deadline

    request.addfinalizer(deadline.child.stop)
    monkeypatch.setattr(deadline, "SECONDS", 1)
    assert math(r"\boxed{9^{9^{9^9}}}", "4") == 0
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(math, r"\boxed{9^{9^{9^9}}}", "4").result() == 0
        monkeypatch.undo()
        assert thread.submit(math, r"\boxed{\sqrt{16}}", "4").result() == 1


@pytest.mark.parametrize(
    ("gold", "reward"), [('["3", "4"]', 1), ("['3', '4']", 1), ('["3", "5"]', 0), ("[3, 4]", 0), (["3", "4"], 1)]
)
def test_a_list_of_answers_may_be_text_as_in_a_csv_file(gold, reward):
    assert math("The answer is 4.", gold) == reward
