"""Whether a reply gives an answer. math-verify reads and compares mathematics, and words are compared as text."""

import itertools
import re
import threading
import unicodedata
from decimal import Decimal
from functools import lru_cache
from typing import Any

SECONDS = 5  # for math-verify to read or compare one reply
NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")
COMMA_NUMBER = re.compile(r"-?[0-9]+,[0-9]{1,2}")  # two numbers, or one with a decimal comma
# In Markdown, `#### Step 1` and `#### 1. Add` are headings.
HEADING = re.compile(r"^#+ +(?!.*(?i:answer))\**(\d+[.):] +\S|[^\W\d]{2}).*\n?", re.MULTILINE)
MARKS = re.compile(r"#### *(\S.*)|<answer>((?s:.*?))</answer>|\\(?:boxed|fbox) *(\{)")
SAID = re.compile(r"answer(?: is:?|:)\** +(.+)\Z", re.IGNORECASE)
LATEX = re.compile(r"\{[^{}]*\}|\\[a-zA-Z]+")
# Times, dates and sequences, which math-verify would divide, add up or take in any order.
DIGIT_GROUPS = re.compile(r"\d+([ :]\d+)+|\d+([-./]\d+){2,}|(?!\d{1,3}(,\d{3})+$)\d+(, ?\d+){2,}")
ARITHMETIC = re.compile(r"[\d)] *([-+*×÷]|\\times|\\cdot|\\div) *(?!10\^)[\d(]")
# What math-verify would miss or misread.
RESPELLINGS: list[tuple[str, Any]] = [
    ("[\u2212\u2013]", "-"),
    (r"\{,\}", ","),
    (r"(?<=[0-9]) ?\\%", "%"),
    (r"-\\?[$€£](?=[0-9])(?![^$]*[\\^])", "-"),
    (r"(?<![\w.])[0-9]+(\.[0-9]+)?[eE][-+]?[0-9]{1,3}\b", lambda number: f"{Decimal(number[0]):f}"),
    (r"(?<=[\u3000-\ud7ff\uff00-\uffef≈~])(?=-?[0-9])", " "),
]


def marked_answer(text: str) -> str | None:
    """What the last of `\\boxed{}`, `#### ` and `<answer>` marks. A heading is no mark, but a last word may be."""
    *lines, last = text.strip().splitlines(keepends=True) or [""]
    is_step = re.match(r"#+ +\W*((step|part) )?\d+[.):] |#+ +\W*(step|part) \d", last, re.IGNORECASE)
    text = HEADING.sub("", "".join(lines)) + ("" if is_step else last)
    for mark in reversed(list(MARKS.finditer(text))):
        if not mark[3]:
            if re.fullmatch(r"\W*(final )?answer\W*", said := mark[1] or mark[2], re.IGNORECASE):
                return None  # a heading, and the answer follows it
            return said.strip() if (inner := marked_answer(said)) is None else inner
        rest = re.sub(r"\\.", "  ", text[mark.end() :])
        depths = itertools.accumulate((each == "{") - (each == "}") for each in rest)
        if (length := next((index for index, depth in enumerate(depths) if depth < 0), None)) is not None:
            return text[mark.end() :][:length].strip()
    return None


def final_answer(solution: str) -> str | None:
    """Of a record. None if no reply can be expected to give it."""
    if (answer := marked_answer(solution)) is None:
        answer = closing[1] if (closing := SAID.search(solution.strip())) else solution.strip()
        has_sentences = "\n" in answer or (answer.endswith(".") and len(answer.split()) > 3)
        if has_sentences and _has_words(answer) and re.search(r"[\d#]", answer):  # a worked solution
            return None
    is_broken_latex = "\\" in answer and marked_answer(rf"\boxed{{{answer}}}") != answer
    return answer if gives(answer, answer) and not is_broken_latex else None


def gives(reply: str, answer: str) -> bool:
    reply, answer = _respelled(reply.rpartition("</think>")[2]), _respelled(answer)
    marked = marked_answer(reply)
    said = reply.strip() if marked is None else marked
    if not _plain(answer) or _plain(said) == _plain(answer):
        return bool(_plain(answer))
    # As a product of letters, "no" would equal "on".
    if _has_words(answer) or DIGIT_GROUPS.fullmatch(answer) or not re.search(r"[-\d\\^=+*/<>,]", _plain(answer)):
        return (closing := SAID.search(said)) is not None and _plain(closing[1]) == _plain(answer)
    if NUMBER.fullmatch(answer) and NUMBER.fullmatch(said):
        return Decimal(said) == Decimal(answer)
    if (NUMBER.fullmatch(answer) and not re.search("[0-9]", said)) or all(map(COMMA_NUMBER.fullmatch, (said, answer))):
        return False
    # math-verify makes a set of the boxes in "\boxed{1} and \boxed{2}", which is right if the answer has several parts.
    whole = marked is not None and "," in answer and reply.count("\\boxed") > 1
    return any(_equal(answer, each) for each in [said, *[reply] * whole])


def _equal(answer: str, said: str) -> bool:
    from math_verify import verify

    # Its time limit is a signal, which only the main thread can have.
    seconds = SECONDS if threading.current_thread() is threading.main_thread() else None
    is_prose = _has_words(said) or bool(re.search(r"\\boxed|\n|\d \d+(?![\d/])", said))
    theirs = _parsed(said, is_prose, seconds)
    if NUMBER.fullmatch(answer) and theirs:  # a reply that only repeats the sum in the question has not worked it out
        result = (str(theirs[-1]) if is_prose else said).rpartition("=")[2]
        if ARITHMETIC.search(result) or ("/" in result and "." not in answer):
            return False
    zeros = re.match(r"-?0\.(0*)", answer)  # which must not use up the digits that are compared
    digits = 6 + (len(zeros[1]) if zeros else 0)
    return verify(_parsed(answer, False, seconds), theirs, float_rounding=digits, timeout_seconds=seconds)


@lru_cache(1024)
def _parsed(text: str, is_prose: bool, seconds: int | None) -> list[Any]:
    """Its readings, and last the text that they were read from."""
    from math_verify import parse

    if is_prose or re.fullmatch(r"-?[0-9.]+ ?%", text):
        return parse(HEADING.sub("", text), parsing_timeout=seconds)
    text = re.sub(r"(?<!\\)\$|\*\*|(?<!\\)\\[][()]", "", text).strip().removesuffix(".")
    forms = [text, *[text.replace(",", ".")] * bool(COMMA_NUMBER.fullmatch(text))]
    return [each for form in forms for each in parse(rf"$\boxed{{{form}}}$", parsing_timeout=seconds)]


def _has_words(text: str) -> bool:
    return bool(re.search(r"[^\W\d_]{3}|(?<!\S)[^\W\d_]{2} +-?[\w$.]|[\u3000-\ud7ff]", LATEX.sub(" ", text)))


def _respelled(text: str) -> str:
    for pattern, replacement in RESPELLINGS:
        text = re.sub(pattern, replacement, text)
    return unicodedata.normalize("NFC", text)


def _plain(text: str) -> str:
    """Without what only dresses an answer up."""
    text = re.sub(r"\\text\w* *\{([^{}]*)\}", r"\1", text).lower().strip().removesuffix(".").strip("*$ \n")
    text = re.sub(r"^\((\w)\)$", r"\1", text.removesuffix("."))
    return re.sub(r" (?=\W)|(?<=\W) ", "", " ".join(text.split()))
