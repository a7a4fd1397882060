"""Run the code blocks of the README and of every page under docs/, and follow their links.

A page's blocks run in order, in one empty folder and one Python namespace.

- ``python``, ``pycon``, ``sh`` and ``bash`` blocks are run. Every block must name its language.
- A ``text`` block right after one is its output: each line but ``...`` must be among those
  printed, with numbers equal to 1%.
- The line ``<!-- not run: the reason -->`` above a block leaves it out.
"""

import contextlib
import doctest
import io
import math
import os
import re
import shlex
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest
from click.testing import CliRunner

from parerm._cli import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]

FENCE = re.compile(
    r"^(?P<mark> *<!-- not run: \S.*-->\s*\n)?(?P<indent> *)```(?P<language>\w*).*\n"
    r"(?P<code>(?s:.*?))^(?P=indent)```$",
    re.MULTILINE,
)
NOT_CODE = ("text", "json", "toml", "yaml", "csv", "math")


@dataclass
class Block:
    line: int
    language: str
    code: str
    output: str = ""


def blocks_of(text):
    blocks, last_end = [], None
    for match in FENCE.finditer(text):
        language, code = match["language"], textwrap.dedent(match["code"])
        line = text.count("\n", 0, match.start("code")) + 1
        follows_code = last_end is not None and not text[last_end : match.start()].strip()
        last_end = None
        if language == "text" and follows_code:
            blocks[-1].output = code
        elif not match["mark"] and language not in NOT_CODE:
            assert language in RUNNERS, f"line {line}: name the language, or mark the block"
            blocks.append(Block(line, language, code))
            last_end = match.end()
    return blocks


def run_python(code, namespace):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(code, namespace)
    return output.getvalue()


def run_session(code, namespace):
    session = doctest.DocTestParser().get_doctest(code, {}, "block", None, 0)
    session.globs = namespace
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert not runner.run(session, clear_globs=False).failed
    return ""


def run_shell(code, _):
    commands = [line for line in code.replace("\\\n", " ").splitlines() if line.strip()]
    unquoted = re.sub(r"""'[^']*'|"[^"$`]*\"""", "", code)
    if all(c.startswith("parerm ") for c in commands) and not re.search(r"[|&;<>$`*]", unquoted):
        # In this process, since importing the libraries anew would take most of the time.
        return "".join(run_parerm(shlex.split(c, comments=True)[1:]) for c in commands)
    python = shlex.quote(sys.executable)
    prelude = f'python() {{ {python} "$@"; }}\nparerm() {{ python -m parerm "$@"; }}\n'
    done = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", prelude + code],
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def run_parerm(arguments):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


RUNNERS = {"python": run_python, "pycon": run_session, "sh": run_shell, "bash": run_shell}


def is_same_line(shown, printed):
    number = r"(-?\d+\.\d+(?:e[-+]?\d+)?)"
    first, second = (re.split(number, " ".join(line.split())) for line in (shown, printed))
    return first[::2] == second[::2] and all(
        math.isclose(float(a), float(b), rel_tol=0.01, abs_tol=1e-6)
        for a, b in zip(first[1::2], second[1::2], strict=True)
    )


def run_page(text):
    namespace = {"__name__": "__main__"}
    for block in blocks_of(text):
        try:
            printed = RUNNERS[block.language](block.code, namespace)
            for shown in block.output.splitlines():
                if shown.strip(" .-"):
                    is_found = any(is_same_line(shown, line) for line in printed.splitlines())
                    assert is_found, f"{shown!r} is not in the output:\n{printed}"
        except Exception as error:
            error.add_note(f"In the block at line {block.line}")
            raise


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page.read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    "page",
    [
        "```python\nassert False\n```",
        "```pycon\n>>> 1 + 1\n3\n```",
        "```sh\nfalse\ntrue\n```",
        "```sh\nparerm summary absent.json\n```",
        "```python\nprint('AUC: 0.64')\n```\n\n```text\nAUC: 0.66\n```",
        "```\nof no language\n```",
    ],
)
def test_a_wrong_block_fails_unless_it_is_marked(page):
    with pytest.raises(AssertionError):
        run_page(page)
    run_page(f"<!-- not run: it is wrong -->\n{page}")


def prose_of(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def links_of(page):
    """The file and the anchor of each link within the project."""
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_of_a_page_lead_somewhere(page):
    for path, anchor in links_of(page):
        assert path.exists()
        assert not anchor or anchor in anchors_of(path), path


def test_the_readme_lists_every_page_and_every_figure_is_shown():
    assert {path for path, _ in links_of(PAGES[0])} >= {page.resolve() for page in PAGES[1:]}
    shown = {path for page in PAGES for path, _ in links_of(page)}
    assert shown >= {figure.resolve() for figure in (ROOT / "docs" / "figures").iterdir()}


def test_the_files_that_the_manual_names_exist():
    for page in PAGES:
        for name in re.findall(r"[\w/]+/\w+\.py\b", page.read_text(encoding="utf-8")):
            assert (ROOT / name.lstrip("/")).exists() or (ROOT / "parerm" / name).exists(), page
