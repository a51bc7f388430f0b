"""Whether a reply gives an answer. math-verify reads and compares mathematics, and words are compared as text."""

import itertools
import re
import threading
import unicodedata
from dataclasses import replace
from decimal import Decimal
from functools import lru_cache
from typing import Any

SECONDS = 5  # for math-verify to read or compare one reply
NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")
COMMA_NUMBER = re.compile(r"-?[0-9]+,[0-9]{1,2}")  # two numbers, or one with a decimal comma
# In Markdown, `#### Step 1` and `#### 1. Add` are headings.
HEADING = re.compile(r"^#+ +(?!.*(?i:answer))\**(\d+[.):] +\S|[^\W\d]{2}).*\n?", re.MULTILINE)
LINE = r"[*: ]*(?:\n\s*(?!\d\. |[\\$\[]+\n))?([^\s*:].*)"  # its rest, or the next unless that opens a list or a display
MARKS = re.compile(
    rf"#### *(\S.*)|<answer>((?s:.*?))</answer>|(?im:^[#* ]*(?:final )?answer\**:){LINE}|\\(?:boxed|fbox) *\{{"
)
SAID = re.compile(rf"(?:answer|(?:correct|right|best) (?:option|choice))(?: is\b|\**:){LINE}", re.IGNORECASE)
BOX = r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}"
LATEX = re.compile(r"\{[^{}]*\}|\\[a-zA-Z]+")
# Times, dates, sequences and bits, which math-verify would divide, add up, take in any order or shorten.
DIGIT_GROUPS = re.compile(r"0\d{3,}|\d+([ :]\d+)+|\d+([-./]\d+){2,}|(?!\d{1,3}(,\d{3})+$)\d+(, ?\d+){2,}")
CODE = re.compile(r"[A-Z]_?\{?\d|\d\)?_|^\w*[a-z]\d\w*$")  # C2H6 is no product, and 1010_2 is not 1010
ARITHMETIC = re.compile(r"[\d)] *([-+*÷]|\\times|\\cdot|\\div) *[\d(]")
LARGE_EXPONENT = re.compile(r"\^\{?-?([4-9]|\d{2,3})\b")
PLAIN_WORD = re.compile(r"(?<!\S)(?!(?:of|the|and|or|to|[ap]m|pi|mod)\b)[a-z]{2,}(?![^\s.,:;])|[\u3040-\u9fff]{4}")
# Other letters after a number are variables, as in `2x` or `2 ab`.
UNIT = r"(?:[kcmμn]?[mgsLNJWV]|[hK]|[kMG]?(?:Hz|Pa)|ml|ft|in|lb|oz|hr|yd|mi|(?!abc|xyz)[a-z]{3,})"
QUANTITY = re.compile(
    rf"(.*?(?:[\d}}]|\\pi))( *° ?[CF]?| *[\u4e00-\u9fff]{{1,3}}"
    rf"|(?: +|(?=[kcm][mglL]))(?:square |cubic )?{UNIT}(?:(?:/| per ){UNIT})?(?:\^\{{?-?\d\}}?)?)"
)
LAST_UNIT = re.compile(r"(?:[\d}]|\\pi)[ $*]*((?:°|[^\W\d_])(?:\^\{?-?\d|\D)*)$")
# Mathematics between delimiters, or else a stretch of a sentence that may be mathematics without them.
FORMULA = re.compile(
    r"\$\$[^$]*\$\$|\$[^$\n]*\$(?!\d)|\\\(.*?\\\)|\\\[(?s:.*?)\\\]"
    r"|(?<![^\s*$])((?:[-\d(\\]|[a-z][-+^])[^\s$]*(?: [-+*/=\\\d(][^\s$]*)*(?<![.,;:*]))"
)
MANTISSA = r"(?<![0-9a-zA-Z_.^/])(?<!\d,)([0-9]+(?:\.[0-9]+)?)"
POWERS = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12, "千": 3, "万": 4, "亿": 8}
SUPERSCRIPTS = str.maketrans("⁻⁰¹²³⁴⁵⁶⁷⁸⁹", "-0123456789")
# What math-verify would miss or misread.
RESPELLINGS: list[tuple[str, Any]] = [
    (r"(?im)^#+ *\**(final )?answer[*: ]*$", "Answer:"),
    (r"\n+(?=[Oo]r \W*[A-J]\b)", " "),
    (rf"{BOX}(?:[$ ,]*(?:(?:and|or)[$ ]*)?{BOX})+", lambda run: rf"\boxed{{{', '.join(re.findall(BOX, run[0]))}}}"),
    ("[\u2212\u2013]", "-"),
    (r"\{,\}", ","),
    (r"\\[$!]|(?<=\d)\\,(?=\d{3})", ""),
    (r"(?<!\\)(\\[ ,;:]|\\q?quad)", " "),
    (r" *\\(?:text[a-z]*|mbox|math(?:rm|bf)) *\{ *([^{}]*)\}", r" \1"),
    (r"(?<=[0-9]) ?(\\%|percent\b)", "%"),
    (r"\^ ?(\\circ|\{\\circ\})|(?<=[\d}]) degrees?\b", "°"),
    (r"-[$€£](?=[0-9])(?![^$]*[\\^])", "-"),
    ("×", r"\\times "),
    (r"√(\d+|\w)", r"\\sqrt{\1}"),
    ("[⁻⁰¹²³⁴-⁹]+", lambda power: f"^{{{power[0].translate(SUPERSCRIPTS)}}}"),
    (r"(?<=[a-z])\^\{(\d)\}(?!\d)", r"^\1"),
    (r"(?<![\w/.])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (rf"{MANTISSA} ?({'|'.join(POWERS)})(?![a-z])", lambda number: f"{number[1]}e{POWERS[number[2]]}"),
    (rf"{MANTISSA} *(?:\\times|\\cdot|[x*]) *10\^(?:\{{(-?\d{{1,3}})\}}|(-?\d{{1,3}})(?!\.?\d))", r"\1e\2\3"),
    (rf"{MANTISSA}[eE][-+]?[0-9]{{1,3}}(?![0-9a-zA-Z])", lambda number: f"{Decimal(number[0]):f}"),
    (r"(?<=[\u3000-\ud7ff\uff00-\uffef≈~])(?=-?[0-9])", " "),
]


def final_answer(solution: str) -> str | None:
    """Of a record. None if no reply can be expected to give it."""
    if (answer := _stated(text := _respelled(solution))) is None:
        answer = text.strip()
        words = [each for each in PLAIN_WORD.findall(LATEX.sub(" ", solution)) if each in answer]  # not "million"
        has_number = re.search(r"[\d#]", answer) and not _quantity(answer)[1]
        if len(words) > (0 if has_number else 3) or (has_number and "\n" in answer and _has_words(answer)):
            return None  # a worked solution
    is_broken_latex = "\\" in answer and _marked(rf"\boxed{{{answer}}}") != answer
    return answer if _plain(answer) and not is_broken_latex else None


def gives(reply: str, answer: str) -> bool:
    """`answer` is a `final_answer`."""
    if "<think>" in (reply := reply.rpartition("</think>")[2]):
        return False
    stated = _stated(reply := _respelled(reply))
    said = reply.strip() if stated is None else stated
    if _bare(said) == _bare(answer):
        return True
    if re.fullmatch("[a-z]", _plain(answer)):
        return _chooses(said, _plain(answer))
    value, unit = _quantity(answer)
    if is_text(answer) or DIGIT_GROUPS.fullmatch(value):
        return _plain(said) == _plain(answer)
    if stated and not _is_prose(first := re.split(r"\. +(?=[A-Z])(?!Or )|,? (?:because|since) ", said)[0]):
        said = first
    if unit and (theirs := LAST_UNIT.search(said)) and not _begins_with_unit(theirs[1], unit):
        return False
    if not _is_prose(said):
        said = _quantity(said)[0]
        return said == value or (not CODE.search(said) and _equal(value, said, is_prose=False))
    # After `Answer:` math-verify takes the first number, and otherwise the last. A stated answer must have only one.
    readings = [said, *[f"Answer: {said}"] * bool(stated)]
    return not said.startswith("not ") and all(_equal(value, each, is_prose=True) for each in readings)


def is_text(answer: str) -> bool:
    """As a product of letters, "no" would equal "on"."""
    value = _quantity(answer)[0]
    return _has_words(value) or bool(CODE.search(value)) or not re.search(r"[-\d\\^=+*/<>,π]", value)


def _marked(text: str, depth: int = 3) -> str | None:
    """What the last of the `MARKS` marks. A heading is no mark, but a last word may be."""
    *lines, last = text.strip().splitlines(keepends=True) or [""]
    is_step = re.match(r"#+ +\W*((step|part) )?\d+[.):] |#+ +\W*(step|part) \d", last, re.IGNORECASE)
    text = HEADING.sub("", "".join(lines)) + ("" if is_step else last)
    for mark in reversed(list(MARKS.finditer(text))):
        if mark.lastindex:
            inner = _marked(mark[mark.lastindex], depth - 1) if depth else None  # a reply may repeat a mark endlessly
            return mark[mark.lastindex].strip() if inner is None else inner
        rest = re.sub(r"\\.", "  ", text[mark.end() :])
        depths = itertools.accumulate((each == "{") - (each == "}") for each in rest)
        if (length := next((index for index, depth in enumerate(depths) if depth < 0), None)) is not None:
            return text[mark.end() :][:length].strip()
    return None


def _stated(text: str) -> str | None:
    """`The answer is` counts only inside a mark or without one, since a reply may go on: "This answer is right"."""
    marked = _marked(text)
    return said[-1].strip() if (said := SAID.findall(text if marked is None else marked)) else marked


def _chooses(said: str, letter: str) -> bool:
    """The option's text or a reason may follow its letter, and no other option may."""
    label = re.match(rf"(?i)(option |choice )?\(?{letter}(\)|[.:]\s|\s*(\n|$)|,? (because|since)\b)", _bare(said))
    capitals = r"(?<![\w°'])(?![AI] (?!or |and |is )[a-z])[A-J](?![\w'])"
    others = re.findall(rf"{capitals}|\b[a-j](?=\))|(?<=\bor )[a-j]\b(?! \w)", said)
    return bool(label) and {each.lower() for each in others} <= {letter}


def _quantity(text: str) -> tuple[str, str]:
    """Its value, and its unit if it has one."""
    found = QUANTITY.fullmatch(text := _bare(text))
    return (found[1], found[2].strip()) if found and not _has_words(found[1]) else (text, "")


def _begins_with_unit(text: str, unit: str) -> bool:
    """A word may be singular or plural, but `ms` is not `m`."""
    text, unit = (re.sub(r"(?<=[a-z]{3})s\b|(?<=°) (?=[CF]\b)", "", each) for each in (text, unit))
    return bool(re.match(rf"{re.escape(unit)}(?![\w/^]| per | squared)", text))


def _equal(answer: str, said: str, is_prose: bool) -> bool:
    from math_verify import verify

    if NUMBER.fullmatch(answer) and NUMBER.fullmatch(said):
        return Decimal(said) == Decimal(answer)
    if (NUMBER.fullmatch(answer) and not re.search("[0-9]", said)) or all(map(COMMA_NUMBER.fullmatch, (said, answer))):
        return False
    # Its time limit is a signal, which only the main thread can have.
    seconds = SECONDS if threading.current_thread() is threading.main_thread() else None
    ours, theirs = _parsed(answer, False, seconds), _parsed(said, is_prose, seconds)
    if NUMBER.fullmatch(answer) and theirs:  # a reply that only repeats the sum in the question has not worked it out
        result = (str(theirs[-1]) if is_prose else said).rpartition("=")[2]
        if ARITHMETIC.search(result) or ("/" in result and "." not in answer):
            return False
    # It rounds to decimal places, so a small number's leading zeros must not use up the digits that are compared.
    both = f"{answer} {theirs and theirs[-1]}"
    zeros = max([0, *map(len, re.findall(r"\b0\.(0*)", both)), *map(int, LARGE_EXPONENT.findall(both))])
    return verify(ours, theirs, float_rounding=6 + zeros, numeric_precision=15 + zeros, timeout_seconds=seconds)


@lru_cache(1024)
def _parsed(text: str, is_prose: bool, seconds: int | None) -> list[Any]:
    """Its readings, and last the text that they were read from."""
    from math_verify import LatexExtractionConfig, parse

    text = text.replace("π", r"\pi ").replace("°", r"^\circ")
    if is_prose or re.fullmatch(r"-?[0-9.]+ ?%", text):
        return parse(FORMULA.sub(_delimited, HEADING.sub("", text)), parsing_timeout=seconds)
    usual = LatexExtractionConfig().normalization_config
    latex = LatexExtractionConfig(normalization_config=replace(usual, units=False))  # or 2t would equal 2
    forms = [text, *[text.replace(",", ".")] * bool(COMMA_NUMBER.fullmatch(text))]
    return [each for form in forms for each in parse(rf"$\boxed{{{form}}}$", [latex], parsing_timeout=seconds)]


def _delimited(formula: re.Match[str]) -> str:
    """Or math-verify would find only the 2 in `2\\sqrt{3}`."""
    return rf"\({formula[0]}\)" if re.search(r"\\[a-z]|\^|\d[xyzni]\b|^\(.*, .*\)$", formula[1] or "") else formula[0]


def _is_prose(said: str) -> bool:
    value = _quantity(said)[0]
    return _has_words(value) or bool(re.search(r"\\boxed|\n|\d \d", value))


def _has_words(text: str) -> bool:
    text = re.sub(r" (and|or) ", ",", LATEX.sub(" ", text))  # which math-verify reads as a set
    return bool(re.search(r"[^\W\d_]{3}|(?<!\S)[^\W\d_]{2} +-?[\w$.]|[\u3000-\ud7ff]", text))


def _respelled(text: str) -> str:
    for pattern, replacement in RESPELLINGS:
        text = re.sub(pattern, replacement, text)
    return unicodedata.normalize("NFC", text)


def _bare(text: str) -> str:
    """Without what only dresses an answer up."""
    return re.sub(r"\$|\*\*|(?<!\\)\\[][()]", "", text).strip("* \n").removesuffix(".").strip()


def _plain(text: str) -> str:
    text = re.sub(r"_\{(\w+)\}|^\((\w)\)$", lambda each: each[2] or f"_{each[1]}", _bare(text).lower())
    text = re.sub(r"(?<=[a-z)])_(?=\d)", "", text)  # H_2O
    return re.sub(r" (?=\W)|(?<=\W) ", "", " ".join(text.split()))
