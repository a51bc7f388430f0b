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
    (
        "B",
        ["B. Paris", "B)", "The correct answer is **B) Paris**.", "<answer>B. Paris</answer>", "#### Answer\nB"],
        ["A or B", "B or C", "B) Paris or C) Bonn", "B. Paris\nC. Bonn", "Bonn", "B is wrong", "(b) or (c)"],
    ),
    (
        "(B)",
        [r"\boxed{\textbf{(B) }12}", "The correct option is B.", "A or B?\nAnswer: B\nExplanation: not C."],
        [r"\boxed{A} or \boxed{B}", "Answer: B\nOr C", "The answer is B, C.", "Answer: B. Or maybe A."],
    ),
    ("A", ["The answer is A.\n\nHope this helps!", "A. A dog, I think"], ["The answer is a prime.", "A dog"]),
    (
        2,
        ["Answer: 2\nCheck: 4/2 < 3", "**Answer:** $2$", "Answer:\n2", "The answer is 2, since 1 + 1 < 3."],
        [r"Answer: 2\sqrt{3}", "Answer: 2^{10}", "Answer: 2π", "It is 2√3.", r"So it is 2 \pi", "It is 2x", "2t"],
    ),
    (
        17,
        ["Answer: 17. That took 3 steps.", r"\boxed{17}, so this answer is right."],
        ["Answer: 17 or 18", "Answer: 17 cats and 4 dogs make 21", "The answer is not 17.", "17 million", "17_8"],
    ),
    (r"2\sqrt{3}", [r"Answer: 2\sqrt{3}", "2√3", r"It is 2\sqrt{3}.", r"\boxed{\sqrt{12}\text{ cm}}"], ["2"]),
    (r"3\pi", [r"Answer: 3\pi", "Answer: 3π"], ["Answer: 3"]),
    ("x^2+1", ["Answer: x^2+1", "The answer is $1 + x^2$."], ["Answer: 1"]),
    ("(3, 4)", ["Answer: (3, 4)"], ["Answer: (4, 3)"]),
    (18, [r"Answer: \$18", r"The answer is \$18.", r"She makes \$18."], [r"Answer: \$180", "<answer>9*2</answer>"]),
    ("45 minutes", [r"\boxed{45}", "It takes 45 minutes in all.", "It is 45."], ["45 hours", "It takes 45 hours."]),
    ("12 apples", [r"\boxed{12}", "She has 12 apples."], ["12 pears", "13 apples"]),
    ("90°", [r"\boxed{90^\circ}", "90", "It is 90 degrees."], ["90 radians", "9°"]),
    ("25°C", [r"\boxed{25}", r"\boxed{25^{\circ}\text{C}}", "It is 25 °C."], ["25°F", "25 K"]),
    (r"5\text{ cm}", ["5cm", r"\boxed{5.0\,\mathrm{cm}}"], ["5 km", "5km", "5 cm^2", r"So $5$ km.", "It is 5 cm/s"]),
    ("9.8 m/s^2", ["9.8", "It is 9.8 m/s²."], ["9.8 m/s", "2"]),
    ("2 x", [r"\boxed{2x}"], ["2"]),
    ("3 million", ["3,000,000", "About 3 million."], ["3", "3 billion"]),
    ("1 1/2", ["1.5", r"\boxed{\frac32}", "It is 1 1/2."], ["1/2", "5.5"]),
    (r"1.6 \times 10^{-19}", ["1.6e-19", "It is 1.6 × 10⁻¹⁹ C."], [r"\boxed{3.2\times10^{-19}}", "0", "10^{-20}"]),
    ("6.02e23", [r"\boxed{6.02\times10^{23}}"], [r"\boxed{6.03\times10^{23}}"]),
    ("2^{-70}", [r"\boxed{\frac{1}{2^{70}}}"], ["2^{-71}", "0.0"]),
    ("(1, 2e-9)", [r"(1, 2 \cdot 10^{-9})"], ["(1, 3e-9)"]),
    (0, ["It is 0.0"], ["It is 1e-9"]),
    ("C2H6", [r"\boxed{\mathrm{C_2H_6}}", r"\boxed{C_{2}H_{6}}"], ["C6H2"]),
    ("H2O", ["The answer is H2O."], ["O2H", "2"]),
    ("1010_2", [r"\boxed{1010_{2}}"], ["1010_3", "10102"]),
    (34, ["<think>33?</think>34"], ["<think>Let me try 34", r"<think>\boxed{34}", "<think>a</think>b<think>34"]),
    ("1, 2, 3", [r"\boxed{1,\ 2,\ 3}", r"\boxed{1,\,2,\,3}"], [r"\boxed{1,\ 2}"]),
    (["4"], ["It is 4."], ["5"]),
    (["Paris", "City of Light"], ["Paris", "Answer: city of light"], ["City"]),
    (["0.5", "1/2", "a half"], ["A half", "0.50"], ["2"]),
    ("0110", ["Answer: 0110"], ["110"]),
    (4, ["It is 4 (twice 2 is 4)."], ["The point is (3, 4).", "4万", "Answer: " * 1000]),
    ("x = 10^{-19}", [r"\boxed{10^{-19}}"], ["x = 10^{-20}"]),
    (8, ["The answer is 8.\n\nI took 3 steps."], ["Answer: 8. Or maybe 9."]),
    ("War of 1812", ["war of 1812"], ["1812"]),
]


@pytest.mark.parametrize(("answer", "right", "wrong"), CASES)
def test_only_the_right_replies_earn(answer, right, wrong):
    assert [each for each in right + wrong if ExactAnswer()({"Answer": answer}, each)] == right


WORKED = ["Add 3.\nThen 4.", "Adding two and two we get 4", "So he has 5 apples", "Two and two always make just four"]


@pytest.mark.parametrize("answer", [" ", None, float("nan"), [], [None], r"\frac{1}{2", r"\boxed{}", *WORKED])
def test_an_answer_that_no_reply_could_give_is_refused(answer):
    with pytest.raises(UserError, match=r"no reply could earn|must be text or a number"):
        ExactAnswer()({"answer": answer}, "7")


@pytest.mark.parametrize("answer", [[1, 2], ["A", "C"]], ids=str)
def test_the_parts_of_an_answer_are_not_taken_for_aliases(answer):
    with pytest.raises(UserError, match="write them as one text"):
        ExactAnswer()({"answer": answer}, "1")


@pytest.mark.parametrize(
    "record", [{"grader": {"Truth": "9"}}, {"grader": '{"truth": "9"}'}, {"grader.truth": "9"}], ids=str
)
def test_a_dot_names_a_field_inside_a_column(record):
    assert [ExactAnswer("grader.truth")(record, each) for each in "89"] == [0, 1]


def test_it_works_off_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(ExactAnswer(), {"answer": "0.25"}, r"\boxed{\frac14}").result() == 1
