"""Reading a sweep file into cells. Nothing here trains."""

import importlib
import pickle
import sys
from pathlib import Path

import pytest

import psgd
from psgd.analysis.sweeps.cells import make_cells
from psgd.analysis.sweeps.design import read_design
from psgd.analysis.sweeps.objects import as_shipped
from psgd.cli import main
from psgd.launching import pickling
from psgd.launching.shipping import is_installed
from tests.support import ROOT, Line

HEAD = 'problem = "quadratic"\nsimulate = true\n'


def cells_of(source, **overrides):
    return make_cells(read_design(source, overrides), Path("out").absolute())


def written(text, name="sweep.toml", encoding="utf-8"):
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def digest_of(source, **overrides):
    (cell,) = cells_of(source, **overrides)
    return cell.digest


def test_a_variant_replaces_an_axis_and_may_bring_its_own():
    text = """max-delay = 9
        [grid]
        max_delay = [1, "none"]
        seed = [0, 1]
        [[variant]]
        name = "async"
        [[variant]]
        name = "sync"
        algorithm = "sync"
        max_delay = 0
        grid.lr = [0.1, 0.2]
    """
    cells = cells_of(written(HEAD + text))
    assert [(c.variant, c.options["max_delay"], c.options["seed"], c.options.get("lr")) for c in cells] == [
        *[("async", bound, seed, None) for bound in (1, None) for seed in (0, 1)],
        *[("sync", 0, seed, lr) for seed in (0, 1) for lr in (0.1, 0.2)],
    ]


def test_an_override_beats_the_grid_and_the_variants():
    path = written(HEAD + 'workers = 2\n[grid]\nseed = [0, 1]\n[[variant]]\nname = "a"\nlr = 0.5')
    cells = cells_of(path, seed=7, lr=0.1, grid={"workers": range(1, 3)})
    assert [(c.options["seed"], c.options["lr"], c.options["workers"]) for c in cells] == [(7, 0.1, 1), (7, 0.1, 2)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_dealy = 3", "unknown key 'max_dealy'; did you mean 'max_delay'"),
        ("[gird]\nlr = [1]", "did you mean 'grid'"),
        ('[[variant]]\nname = "a"\nwokers = 2', "variant 'a': unknown key 'wokers'; did you mean 'workers'"),
        ("[grid]\nlr = 0.1", "lr must be a list"),
        ('[grid]\nsampling = "rr"', "sampling must be a list"),
        ("[grid]\nlr = []", "lr lists no value"),
        ("[grid]\nlr = [1, 1.0]", "lr lists 1.0 twice"),
        ("[grid]\nlr = [0.1, -1]", "--lr must be a positive number, not -1"),
        ("lr = [0.1, 0.2]", r"lists go under \[grid\]"),
        ("max_delay = 1\nmax-delay = 2", "max_delay is given twice"),
        ('out = "x"', "a sweep takes no out"),
        ('[variant]\nname = "a"', "two brackets"),
        ("[[variant]]\nlr = 1", "variant 1 needs a name"),
        ('[[variant]]\nname = "a"\n[[variant]]\nname = "a"', "two variants are named 'a'"),
        ('max_delay = 4\n[grid]\nalgorithm = ["con", "sync"]', "cell algorithm=sync: sync has no delay"),
        ('[grid]\nlr_schedule = ["cosine", "cosin"]', "did you mean 'cosine'"),
        ('[grid]\nproblem = ["quadratic", "digit"]', "did you mean 'digits'"),
        ('[grid]\nworker_time = [0.1, "exponential:0"]', "expected a positive number"),
        ("[speedup]\nlos = 1", "did you mean 'loss'"),
        ("[speedup]\ntest_accuracy = 90", "between 0 and 1"),
        ("lr = ", "sweep.toml cannot be read"),
        ("[grid]\n" + "".join(f"{k} = {[*range(1, 101)]}\n" for k in ("lr", "seed", "workers")), "1,000,000 cells"),
    ],
)
def test_a_bad_file_is_refused_before_anything_is_written(text, message):
    with pytest.raises(psgd.InputError, match=message):
        psgd.sweep(written(HEAD + text), "out")
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent.toml"], "there is no file absent.toml"),
        (["sweep.toml", "--set", "lr"], "--set must be KEY=VALUE"),
        (["sweep.toml", "--set", "grid.lr=[1,"], "write the value as in TOML"),
        (["sweep.toml", "--set", "grid.lr=0.1,0.2"], "lr must be a list in brackets"),
        (["sweep.toml", "--set", "grid.sed=[1]"], "did you mean 'seed'"),
        (["sweep.toml", "--set", "out=elsewhere"], "--set out"),
        (["sweep.toml", "--processes", "0"], "--processes must be a whole number"),
    ],
)
def test_bad_arguments_give_one_message(words, message, capsys):
    written(HEAD)
    assert main(["sweep", *words, "--out", "out"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("name", "message"), [("digit", "did you mean 'digits'"), ("model.py", "model.py:problem")])
def test_a_misnamed_problem_is_not_taken_for_a_sweep_file(name, message):
    with pytest.raises(psgd.InputError, match=message):
        psgd.sweep(name, "out")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_means_the_same(encoding):
    assert digest_of(written(HEAD.replace("\n", "\r\n"), encoding=encoding)) == digest_of(written(HEAD))


def test_paths_are_relative_to_the_file_and_overrides_to_the_caller():
    written("", "project/model.py")
    path = written('problem = "model.py:make"\ndata = "rows.csv"', "project/sweep.toml")
    (cell,) = cells_of(path, test_data="other.csv")
    assert cell.problem == f"{Path('project/model.py').absolute()}:make"
    assert cell.options["data"] == str(Path("project/rows.csv").absolute())
    assert cell.options["test_data"] == str(Path("other.csv").absolute())


@pytest.mark.parametrize("changed", ["model.py", "layers.py", "rule.py", "rows.csv", "images/a.bin"])
def test_a_cell_is_another_once_its_code_or_data_changes(changed):
    for name in ("layers.py", "rule.py", "rows.csv", "images/a.bin", "notes.py"):
        written("# one", name)
    written("from layers import *", "model.py")
    source = {"problem": "model.py:make", "rule": "rule.py:Mine", "data": "rows.csv", "test_data": "images"}
    before = digest_of(source)
    written("# unrelated", "notes.py")
    assert digest_of(source) == before
    written(Path(changed).read_text() + " # two", changed)
    assert digest_of(source) != before


def test_a_module_counts_by_its_source_too():
    written("# one", "own_models.py")
    before = digest_of("own_models:make")
    written("# two", "own_models.py")
    assert digest_of("own_models:make") != before


def test_code_beside_a_library_is_still_the_users_own():
    assert all(is_installed(module.__file__) for module in (psgd, pytest, sys.modules["pathlib"]))
    assert not is_installed(ROOT / "psgd_trials/model.py") and not is_installed(f"{sys.prefix}/src/app/model.py")


def test_an_object_counts_by_its_data_and_its_code():
    def problem(body):
        scope = {"Line": Line, "__name__": "__main__"}
        exec(f"class Mine(Line):\n def evaluate(self, x): return {body}", scope)
        return scope["Mine"]

    digest = digest_of(problem("{}")())
    assert digest == digest_of(problem("{}")())
    assert digest != digest_of(problem("{}")(seed=1))
    assert digest != digest_of(problem("{'a': 1}")())


@pytest.fixture
def own_module(monkeypatch):
    def imported(text):
        written(text, "own_problem.py")
        monkeypatch.syspath_prepend(Path.cwd())
        return importlib.import_module("own_problem")

    yield imported
    del sys.modules["own_problem"]


def test_an_object_counts_by_what_a_script_has_set_in_its_module(own_module):
    module = own_module("SCALE = 1\nclass Mine:\n def scale(self): return SCALE")
    before = digest_of(module.Mine())
    assert digest_of(module.Mine()) == before
    module.SCALE = 2
    assert digest_of(module.Mine()) != before


def test_an_object_goes_by_its_name_if_its_module_cannot_be_copied(own_module):
    module = own_module("import threading\nLOCK = threading.Lock()\ndef make(): return LOCK")
    (cell,) = cells_of(module.make)
    assert pickle.loads(as_shipped(pickling.dumps, cell)).problem is module.make


def test_the_order_within_a_set_does_not_count():
    names = [f"name{number}" for number in range(99)]
    one, other = Line(), Line()
    one.names, other.names = set(names), set(names) | set(map(str, range(999)))
    for number in range(999):
        other.names.remove(str(number))
    assert list(one.names) != list(other.names) and digest_of(one) == digest_of(other)


@pytest.mark.parametrize("path", sorted((ROOT / "launch/sweeps").glob("*")), ids=lambda path: path.name)
def test_the_shipped_sweeps_are_valid(path):
    cells = cells_of(path)
    assert len({cell.digest for cell in cells}) == len(cells) > 1
