import gzip

import pytest

from psgd.errors import InputError
from psgd.problems.least_squares import least_squares
from psgd.problems.loading import load_problem
from psgd.problems.logistic import logistic

BODY = "1.5,-2,yes\n0.25,3,no\n4,0,yes\n"
CLEAN = "width,height,kind\n" + BODY
FEATURES, LABELS = [[1.5, -2], [0.25, 3], [4, 0]], [1, -1, 1]

SAVED = {
    "clean": CLEAN,
    "no header": BODY,
    "windows": "\ufeff" + BODY.replace("\n", "\r\n"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "latin-1": CLEAN.replace("width", "größe").encode("latin-1"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "decimal commas, no header": BODY.replace(",", "\t").replace(".", ","),
    "quoted decimal commas": '"1,5",-2,yes\n"0,25",3,no\n4,0,yes\n',
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "spaces": CLEAN.replace(",", "   "),
    "padding": CLEAN.replace(",", " , ").replace("\n", " \n"),
    "trailing separators": CLEAN.replace("\n", ",\n") + ",,,\n",
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n  \n"),
    "quotes": '"width, cm","height\n(cm)","kind"\n"1.5","-2","yes"\n"0.25","3","no"\n"4","0","yes"',
    "title": "Sizes, as measured\nExported,2024-01-01\n\n" + CLEAN,
    "title, no header": "Sizes,,\n" + BODY,
    "pandas index": ",a,b,kind\n0,1.5,-2,yes\n1,0.25,3,no\n2,4,0,yes\n",
    "pandas index saved twice": ",Unnamed: 0,a,b,kind\n0,0,1.5,-2,yes\n1,1,0.25,3,no\n2,2,4,0,yes\n",
    "pandas' own names": ",0,1,2\n7,1.5,-2,1\n1,0.25,3,0\n2,4,0,1\n",
    "savetxt": "# a b y\n1.5e+00 -2.0e+00 1\n2.5e-01 3 -1\n# a note\n4 0 1\n",
    "joined files": CLEAN.replace("4,0", "width,height,kind\n4,0"),
    "joined Windows files": "\ufeff" + CLEAN.replace("4,0", "\ufeffwidth,height,kind\n4,0"),
    "accents in two spellings": BODY.replace("yes", "s\xed", 1).replace("yes", "si\u0301"),
    "coordinates": "class,x,y\n1,1.5,-2\n0,0.25,3\n1,4,0\n",
    "label first": "Label,a,b\nYES,1.5,−2\nno,0.25,3\nyes,4,False\n",
    "a label as the column's name": "a,b,y\n1.5,-2,y\n0.25,3,n\n4,0,y\n",
}


@pytest.mark.parametrize("form", SAVED)
def test_each_way_of_saving_gives_the_same_rows(write, form):
    problem = logistic(write("a.csv", SAVED[form]))
    assert (problem.features.tolist(), problem.labels.tolist()) == (FEATURES, LABELS)


def test_the_name_may_be_in_capitals_and_compressed(write):
    assert logistic(write("A.TSV.gz", gzip.compress(CLEAN.encode()))).features.tolist() == FEATURES


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("1,2x,yes", "'2x' in column .* is not a number"),
        ("1,2024_01,yes", "is not a number"),
        ("#DIV/0!,2,yes", "is not a number"),
        ("1,,yes", "missing"),
        (",2,yes", "missing"),
        ("NA,NA,NA", "missing"),
        ("nan,2,yes", "not finite"),
        ("1,1e999,yes", "not finite"),
        ("1,2,?", "label is missing"),
        ("1,2,", "column ('c'|3) is missing"),
        ("1,2", "3 values, but this row has 2"),
        ("1,2,3,yes", "3 values, but this row has 4"),
        ("1,2,maybe", "'maybe' is a third label"),
        ('"1,200.5",2,yes', "thousands"),
        ('"1,200",2,yes', "thousands"),
        ('1,2,"yes', "quote"),
    ],
)
@pytest.mark.parametrize("above", ["", "a,b,c\n", "a,b,c\n\n" + BODY * 30], ids=["first", "second", "later"])
def test_a_broken_row_is_refused_with_its_line(write, above, row, cause):
    line = above.count("\n") + 1
    with pytest.raises(InputError, match=rf"a\.csv, line {line}: .*{cause}"):
        logistic(write("a.csv", f"{above}{row}\n{BODY * 2}"))


@pytest.mark.parametrize(
    ("content", "options", "noticed"),
    [
        ("1,2,\n3,4,\n", {}, True),
        ("1\t2\t\n3\t4\t\n", {}, True),
        ("1,2,\n3,4,\n", {"target": "2"}, False),
        ("a,b,\n1,2,\n3,4,\n", {}, False),
        ("1,2,\n3,4\n", {}, False),
        ("1 2 \n3 4 \n", {}, False),
    ],
)
def test_a_last_column_that_may_be_empty_labels_is_pointed_out(write, capsys, content, options, noticed):
    assert least_squares(write("a.csv", content), **options).labels.tolist() == [2, 4]
    assert ("the labels are taken from column 2" in capsys.readouterr().err) == noticed


@pytest.mark.parametrize(("train", "noticed"), [("id,a,b\n7,1,2\n", True), ("a,b\n1,2\n", False)])
def test_a_test_file_that_may_have_an_index_and_no_labels_is_pointed_out(write, capsys, train, noticed):
    assert least_squares(write("a.csv", train), write("b.csv", "8,3,\n")).test_labels.tolist() == [3]
    assert ("b.csv: the rows end with an empty field" in capsys.readouterr().err) == noticed


def test_lines_and_decimal_marks_hold_across_a_long_file(write):
    whole = "1;2\n" * 30_000
    assert least_squares(write("a.csv", whole + "1,125;2,5\n")).features[-2:].tolist() == [[1], [1.125]]
    with pytest.raises(InputError, match=r"line 30002: '1\.25' has another decimal mark than '1,5' on line 1"):
        least_squares(write("a.csv", f"1,5;2\n{whole}1.25;2\n"))


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ("", {}, "no rows"),
        ("a,b,c\n", {}, "no rows"),
        ("1\n2\n", {}, "needs a column of features"),
        ("a,b\n1,2,3\n4,5,6\n", {}, "line 2: the header on line 1 has 2"),
        ("0,1,2\n3,4,5\n", {}, "line 1: .*--header"),
        ("2023,2024,sales\n3,4,5\n", {}, "line 1: the label 'sales' is not a number.*--header yes"),
        ("a b\n1 2 3\n4 5 6\n", {"header": "yes"}, "line 2: the header on line 1 has 2"),
        ('1,2\n# sizes,"small\n3,4\n', {}, "line 2: a quote is left open"),
        ("900;2\n1.500;3\n", {}, "line 2: the point in '1.500' could mark thousands"),
        ("carat,x,y,z,price\n1,2,3,4,5\n", {}, "'y' or 'price'"),
        ("".join(f"{row},7,1\n" for row in range(1, 9)), {}, "could be an index"),
        ("".join(f"{row},7,1\n" for row in range(9)), {}, "could be an index"),
        ("class,y,a\n1,2,3\n", {}, "'class' or 'y'"),
        (CLEAN, {}, "line 2: the label 'yes' is not a number"),
        (CLEAN, {"target": "hieght"}, "did you mean 'height'"),
        (BODY, {"target": "4"}, "from 1 to 3"),
    ],
)
def test_what_cannot_be_known_is_not_guessed(write, content, options, cause):
    with pytest.raises(InputError, match=cause):
        least_squares(write("a.csv", content), **options)


@pytest.mark.parametrize(
    ("content", "options", "features", "labels"),
    [
        ("0,1,2\n3,4,5\n", {"header": "yes"}, [[3, 4]], [5]),
        ("0,1,2\n3,4,5\n", {"header": "no"}, [[0, 1], [3, 4]], [2, 5]),
        ("0,1,2,price\n3,4,5,6\n", {}, [[3, 4, 5]], [6]),
        ("1.500;2\n0.125;3\n", {}, [[1.5], [0.125]], [2, 3]),
        ("x,y\n3,4\n", {}, [[3]], [4]),
        ("y,x\n3,4\n", {}, [[4]], [3]),
        ("3,4,5\n", {"target": "1"}, [[4, 5]], [3]),
        ("a,Price,b\n3,4,5\n", {"target": "price"}, [[3, 5]], [4]),
    ],
)
def test_the_file_or_an_option_settles_a_doubt(write, content, options, features, labels):
    problem = load_problem("least-squares", {"data": write("a.csv", content), **options})
    assert (problem.features.tolist(), problem.labels.tolist()) == (features, labels)


@pytest.mark.parametrize("train", [CLEAN, ",width,height,kind\n0,1,2,yes\n1,3,4,no\n"])
@pytest.mark.parametrize("test", ["Kind;note;Height;width\nno;late;6;5\n", "5,6,no\n", CLEAN[:18] + "5,6,no"])
def test_a_test_files_columns_line_up(write, train, test):
    problem = logistic(write("a.csv", train), write("b.csv", test))
    assert (problem.test_features.tolist(), problem.test_labels.tolist()) == ([[5, 6]], [-1])


@pytest.mark.parametrize(
    ("test", "cause"),
    [
        ("width,depth,kind\n5,6,no\n", "no column 'height'"),
        ("width,height,width,kind\n5,6,7,no\n", "'width' is used twice"),
        ("5,6,7,no\n", "4 columns, but the training file has 3"),
    ],
)
def test_a_test_file_that_cannot_line_up_is_refused(write, test, cause):
    with pytest.raises(InputError, match=rf"b\.csv.*{cause}"):
        logistic(write("a.csv", CLEAN), write("b.csv", test))
