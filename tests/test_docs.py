"""The manual's links, commands and outputs are those of today's product."""

import re
import shlex
import subprocess

import pytest
from support.processes import TESTS

from gpuwatch.cli.main import cli
from gpuwatch.model.kinds import Kind
from gpuwatch.model.obstacles import Blocker

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert subprocess.run(["git", "check-ignore", "-q", target], cwd=ROOT).returncode, file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def commands_in(page):
    """Those in code blocks and spans, without the reference's lists of optional flags."""
    text = page.read_text()
    blocks = "".join(re.findall(r"(?s)```sh\n(.*?)```", text))
    found = re.findall(r"`(gpuwatch [^`]+)`", text) + re.findall(r"(?m)^\$ (gpuwatch .*)", text)
    found += re.findall(r"(?m)(?:^|sudo |\| )(gpuwatch [^#\n]*)", blocks)
    return [shlex.split(command)[1:] for command in found]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_flags_exist(page):
    for words in commands_in(page):
        own = words[: words.index("--")] if "--" in words else words
        command = cli if not own or own[0].startswith(("-", "[")) else cli.commands[own[0]]
        known = {name for option in command.params for name in option.opts}
        assert set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", " ".join(own))) <= known, words


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_outputs_are_made_by_the_script(page):
    script = (ROOT / "scripts/manual.py").read_text()
    for before, first in re.findall(r"(.*)\n```console\n(.*)", page.read_text()):
        assert f"def {re.fullmatch('<!-- output: (.+) -->', before)[1]}(box)" in script
        assert first.startswith("$ gpuwatch")


def test_every_kind_is_listed():
    listed = set(re.findall(r"`(\w+)`", (ROOT / "docs/incidents.md").read_text()))
    assert {*Kind, *Blocker} <= listed
