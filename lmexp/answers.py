"""Find the number that a text gives as its answer, as GSM8K is marked."""

import re

AFTER_MARK = re.compile(r"#### (-?[\d.,]+)")
NUMBER = re.compile(r"-?[$\d.,]{2,}|-?\d+")  # as loose as lm-evaluation-harness's, so that scores compare


def marked_number(text: str) -> str | None:
    """The one after the first `#### `."""
    return normalised(found[1]) if (found := AFTER_MARK.search(text)) else None


def last_number(text: str) -> str | None:
    return normalised(found[-1]) if (found := NUMBER.findall(text)) else None


def final_answer(solution: str) -> str:
    """What follows a solution's last `#### `, or else all of it."""
    return normalised(solution.rpartition("#### ")[2])


def normalised(answer: str) -> str:
    return re.sub(r"[,$]", "", answer).strip().removesuffix(".").lower()
