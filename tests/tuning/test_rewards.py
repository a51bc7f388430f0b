"""The default reward pays for the right answer, in any usual form, and for nothing else."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from lmexp.errors import UserError
from lmexp.objectives import ExactAnswer

# An answer, the replies that give it, and those that do not.
CASES = [
    (
        7,
        ["7", " 7\n", "It is **7**.", "<answer>7</answer>", "答案是7。", "x = 7", "7 cm", "3+4=7"],
        ["", "17", "2/7", ".7"],
    ),
    (1200.0, ["First 3, so it costs $1,200.", r"\boxed{1.2 \times 10^3}", "1 200"], ["1.200", "200"]),
    ("Work.\n#### 18", ["9 * 2\n#### 18\nOr 5", "It is 18.00. Done...", "#### 18 eggs"], ["18, or rather 180"]),
    (r"Two nests make $\boxed{18}$, in 3 days.", [r"\boxed{18} of 20", r"\boxed{2}? No, \boxed{18}"], ["3"]),
    ("The answer is 6.", ["<think>5</think>6"], [r"<think>\boxed{6}</think>It is 5", "He has -$6", "So \u22126"]),
    (-6, ["He has -$6", "So \u22126"], ["It is 6"]),
    (2, ["#### Step 1\nAdd.\n#### 2", "#### Step 1\nIt is 2.", "#### Answer\n2"], ["#### Step 2", "#### 2. Add\n9"]),
    (3, [r"\boxed{\frac{6}{2}}"], ["Take 5-3", "1+2", "6/2", "1 2"]),
    (2.5, ["So $2.50...", r"\boxed{\frac52}", "5/2", r"\boxed{2{,}5}"], ["25", "5"]),
    ("1,5", ["It is 1,5", r"\boxed{1.5}"], ["15", "5,1"]),
    (1e-07, ["0.0000001", "About 1e-7"], ["0.0000002", "0", "1"]),
    (r"40\%", [r"\boxed{40}", "It is 40%", "0.4"], ["4%"]),
    (r"\left( 2, \frac{\pi}{3} \right)", [r"So $\boxed{(2,\pi/3)}$."], [r"\boxed{(\frac{\pi}{3}, 2)}", "3"]),
    ("2xy - 1", [r"\boxed{-1+2xy}"], [r"\boxed{2xy}", "1"]),
    ("-1, 4", [r"$\boxed{4}$ and $\boxed{-1}$"], [r"\boxed{4}"]),
    ("1,2,3", ["1, 2, 3"], ["3,1,2", "123"]),
    ("2020-01-05", [r"\boxed{2020-01-05}"], ["2020-05-01", "2014"]),
    ("Paris", [" paris.\n", r"So \boxed{\text{Paris}}", "The answer is Paris.", "Hm.\n#### Paris"], ["Not Paris"]),
    ("Cafe\u0301", ["Café"], ["Cafe"]),
    ("no", ["No."], [r"\boxed{on}"]),
    (r"\text{(C)}", ["C", r"\boxed{C}"], ["B"]),
]


@pytest.mark.parametrize(("answer", "right", "wrong"), CASES)
def test_only_the_right_replies_earn(answer, right, wrong):
    assert [each for each in right + wrong if ExactAnswer()({"Answer": answer}, each)] == right


@pytest.mark.parametrize("answer", [" ", None, float("nan"), ["7"], r"\frac{1}{2", r"\boxed{}", "Add 3.\nThen 4."])
def test_an_answer_that_no_reply_could_give_is_refused(answer):
    with pytest.raises(UserError, match=r"no reply could earn|must be text or a number"):
        ExactAnswer()({"answer": answer}, "7")


@pytest.mark.parametrize(
    "record", [{"grader": {"Truth": "9"}}, {"grader": '{"truth": "9"}'}, {"grader.truth": "9"}], ids=str
)
def test_a_dot_names_a_field_inside_a_column(record):
    assert [ExactAnswer("grader.truth")(record, each) for each in "89"] == [0, 1]


def test_it_works_off_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(ExactAnswer(), {"answer": "0.25"}, r"\boxed{\frac14}").result() == 1
