import gzip

import numpy as np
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
    "coordinates": "x,y,class\n" + BODY,
    "other spellings": "a,b,Label\n1.5,−2,YES\n0.25,3,no\n4,False,yes\n",
    "an empty first column": "," + CLEAN.replace("\n", "\n,"),
    "quoted empty fields": CLEAN.replace("\n", ',""\n') + '"","",""\n',
    "an inch mark": CLEAN.replace("width", 'width in 1/8"'),
    "a comment as wide as the table": "# sizes, in cm, by hand\n" + CLEAN,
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


def test_a_test_file_that_may_have_an_index_and_no_labels_is_refused(write):
    test = write("b.csv", "8,3,\n")
    assert least_squares(write("a.csv", "a,b\n1,2\n"), test).test_labels.tolist() == [3]
    with pytest.raises(InputError, match=r"b\.csv could have .* no labels"):
        least_squares(write("a.csv", "id,a,b\n7,1,2\n"), test)


def test_numbers_keep_their_last_bit(tmp_path):
    rows = np.random.default_rng(0).standard_normal((200, 3)) * [1e-30, 1, 1e30]
    np.savetxt(tmp_path / "a.csv", rows, delimiter=",")
    problem = least_squares(str(tmp_path / "a.csv"))
    assert np.column_stack([problem.features, problem.labels]).tolist() == rows.tolist()


@pytest.mark.parametrize("count", [3, 20_000])
def test_a_row_of_totals_is_no_sample(write, count):
    rows = "".join(f"{row},1,2\n" for row in range(count))
    with pytest.raises(InputError, match=f"line {count + 2}: 'Total' in column 'id'"):
        least_squares(write("a.csv", f"id,a,b\n{rows}Total,3,6\n"))


@pytest.mark.parametrize(
    ("name", "cells", "kept"),
    [
        ("id", "7 3 12", False),
        ("Index", "0 1 2", False),
        ("#", "1 2 3", False),
        ("id", "a3f 1e5 77c", False),
        ("", "0 1 0", False),
        ("id", "0.5 1.25 7.5", True),
        ("index", "3 3 8", True),
        ("", "0.5 1.25 7.5", True),
        ("day", "1 2 3", True),
    ],
)
def test_a_leading_column_is_left_out_only_if_it_identifies_the_rows(write, name, cells, kept):
    content = f"{name},a,b\n" + "".join(f"{cell},4,5\n" for cell in cells.split())
    expected = [[float(cell), 4] if kept else [4] for cell in cells.split()]
    assert least_squares(write("a.csv", content)).features.tolist() == expected


@pytest.mark.parametrize(
    ("first", "below"),
    [
        ("2019,2020,2021", "1.5,2.5,3.5"),
        ("2019,2020,2021", "1500,2300,2100 2600,1800,1900"),
        ("2019,2020", "51000,62000 48000,70000"),
        ("450.5,532.1,780", "0.2,0.4,0.1 0.3,0.5,0.9"),
        ("1,2,3", "1.5,2.25,3.5 0.5,1.75,2.5"),
        ("10,25,50", "1,2,3 2,1,3 3,3,1 1,1,2 2,3,3"),
        ("0,1,2", "3,4,5"),
    ],
)
def test_a_first_row_of_numbers_unlike_the_rest_needs_the_option(write, first, below):
    lines = [first, *below.split()]
    path, labels = write("a.csv", "\n".join(lines)), [float(line.split(",")[-1]) for line in lines]
    with pytest.raises(InputError, match=r"a\.csv, line 1: .*--header yes or --header no"):
        least_squares(path)
    assert least_squares(path, header="yes").labels.tolist() == labels[1:]
    assert least_squares(path, header="no").labels.tolist() == labels


@pytest.mark.parametrize(
    "rows",
    ["1,2,3 4,5,6", "1,2,3 5,1,4 2,2,1", "2019,2020,2021 2020,2021,2022", "0,0 0.5,1.5 1.5,2.5", "5,3,1 4.5,2.5,0"],
)
def test_a_first_row_of_numbers_like_the_rest_is_a_sample(write, rows):
    assert len(least_squares(write("a.csv", rows.replace(" ", "\n"))).labels) == len(rows.split())


def test_lines_and_decimal_marks_hold_across_a_long_file(write):
    whole = "1;2\n" * 30_000
    assert least_squares(write("a.csv", whole + "1,125;2,5\n")).features[-2:].tolist() == [[1], [1.125]]
    with pytest.raises(InputError, match=r"line 30002: '1\.25' .* decimals are marked by ','"):
        least_squares(write("a.csv", f"1,5;2\n{whole}1.25;2\n"))


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ("", {}, "no rows"),
        ("a,b,c\n", {}, "no rows"),
        ("1\n2\n", {}, "needs a column of features"),
        ("a,b\n1,2,3\n4,5,6\n", {}, "line 2: the header on line 1 has 2"),
        ("class,age,fare,survived\n3,22,7.25,0\n", {}, "'class' or 'survived'; say which with --target"),
        ("Label,a,b\n1,2,3\n", {}, "'label' or 'b'"),
        ("class,x,y\n1,2,3\n", {}, "'class' or 'y'"),
        ("class,a,target\n1,2,3\n", {}, "'class' or 'target'"),
        ("y,x\n3,4\n", {}, "'y' or 'x'"),
        ("kind,a\nyes,1\nno,2\n", {}, "line 2: 'yes' in column 'kind' .* choose it with --target"),
        ("a,b\nabout 1,1\n2,2\n", {}, "line 2: 'about 1' in column 'a' is not a number$"),
        ("1,2,\n3,4,\n", {}, "labels could be missing; give --target 2"),
        ("1\t2\t\n3\t4\t\n", {}, "labels could be missing"),
        (",2019,2020\n0,4,5\n", {}, "line 1: .*--header yes"),
        pytest.param("a,b\n1,2\n" + "9" * 200_000, {}, "line 3: ", id="a huge field"),
        ("2023,2024,sales\n3,4,5\n", {}, "line 1: the label 'sales' is not a number.*--header yes"),
        ("a b\n1 2 3\n4 5 6\n", {"header": "yes"}, "line 2: the header on line 1 has 2"),
        ('1,2\n# sizes,"small\n3,4\n', {}, "line 2: a quote is left open"),
        ("900;2\n1.500;3\n", {}, "line 2: '1.500' could have a thousands separator"),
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
        ("class,age,survived\n3,22,0\n", {"target": "survived"}, [[3, 22]], [0]),
        ("class,age,survived\n3,22,0\n", {"target": "class"}, [[22, 0]], [3]),
        ("2019,2020\n1,2\n2019,2020\n3,4\n", {"header": "yes"}, [[1], [3]], [2, 4]),
        ("1,2,\n3,4,\n", {"target": "2"}, [[1], [3]], [2, 4]),
        ("a,b,\n1,2,\n3,4,\n", {}, [[1], [3]], [2, 4]),
        ("1,2,\n3,4\n", {}, [[1], [3]], [2, 4]),
        ("1 2 \n3 4 \n", {}, [[1], [3]], [2, 4]),
        ("0,1,2,price\n3,4,5,6\n", {}, [[3, 4, 5]], [6]),
        ("1.500;2\n0.125;3\n", {}, [[1.5], [0.125]], [2, 3]),
        ("x,y\n3,4\n", {}, [[3]], [4]),
        ("3,4,5\n", {"target": "1"}, [[4, 5]], [3]),
        ("a,Price,b\n3,4,5\n", {"target": "price"}, [[3, 5]], [4]),
    ],
)
def test_the_file_or_an_option_settles_a_doubt(write, content, options, features, labels):
    problem = load_problem("least-squares", {"data": write("a.csv", content), **options})
    assert (problem.features.tolist(), problem.labels.tolist()) == (features, labels)


@pytest.mark.parametrize("train", [CLEAN, ",width,height,kind\n0,1,2,yes\n1,3,4,no\n"])
@pytest.mark.parametrize("test", ['Kind;note;Height;width\nno;"very\nlate";6;5\n', "5,6,no\n", CLEAN[:18] + "5,6,no"])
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
