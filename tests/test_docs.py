"""Each page's commands and examples, in order, in one folder. A block under `<!-- not run: WHY -->` is only parsed.

One under `<!-- simulated: WHY -->` trains without ranks.
"""

import functools
import re
import shlex
import sys
from pathlib import Path

import pytest

import psgd
from psgd import cli
from tests.support import ROOT, run_command

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(<!-- (?:not run|simulated): .+ -->\n)?```(\w*)\n((?s:.*?))^```", re.MULTILINE)


def check_command(line, run):
    words = shlex.split(line, comments=True)
    for word in words:
        assert not re.match(r"(launch|docker|benchmarks|examples)/", word) or (ROOT / word).exists(), line
    if run and words[0] == "psgd":
        assert cli.main(words[1:]) == 0, line
    elif run:
        command = run_command(words, PATH=f"{Path(sys.executable).parent}:/usr/bin:/bin")
        assert command.status == 0, command.stderr
    elif "psgd" in words:
        cli._parser().parse_args(words[words.index("psgd") + 1 :])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_commands_and_examples(page, monkeypatch):
    text, names = page.read_text(), {"__name__": "__main__"}
    assert text.startswith("# ")
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    Path("launch").symlink_to(ROOT / "launch")
    train = psgd.train
    for remark, language, code in BLOCK.findall(text):
        not_run = "not run:" in remark
        monkeypatch.setattr(psgd, "train", functools.partial(train, simulate=True) if "simulated:" in remark else train)
        if language == "python":
            program = compile(code, page.name, "exec")
            not_run or exec(program, names)
        elif language == "toml" and (name := re.match(r"# (\S+\.toml)\n", code)):
            Path(name[1]).write_text(code)
        elif language == "sh":
            for line in code.replace("\\\n", " ").splitlines():
                if line.strip() and not line.startswith("#"):
                    check_command(line, run=not not_run)
