"""In every page, commands are parsed and links are followed. `test_recipes.py` runs the recipes."""

import re

import pytest

import llava_trt
from llava_trt.cli.main import _app
from tests.docs.pages import README, RECIPES, ROOT, blocks, commands, missing, steps

MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [README, ROOT / "CHANGELOG.md", ROOT / "eval/README.md", *MANUAL, *ROOT.glob("vision/*.md")]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_commands_and_examples_parse_and_links_lead_somewhere(page):
    for program, *words in (words for code in blocks(page, "sh", "") for words in commands(code)):
        if program == "llava-trt":
            _app().parse_args(words, exit_on_error=False, print_error=False)
    for module in re.findall(r"python -m (eval(?:\.[a-z_]+)+)", page.read_text(encoding="utf-8")):
        assert (ROOT / f"{module.replace('.', '/')}.py").exists()
    for code in blocks(page, "python"):
        compile(code, page, "exec")
        assert set(re.findall(r"llava_trt\.(\w+)", code)) <= set(llava_trt.__all__)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readmes_run_is_an_excerpt_of_a_recipe_that_is_run():
    [(command, excerpt)] = steps(README)
    whole_command, whole = steps(RECIPES / "wrong-answers.md")[0]
    assert command == whole_command
    assert excerpt
    assert missing(excerpt, whole, key=lambda text: " ".join(text.split())) == []


def test_the_readme_names_todays_wheel():
    assert f"llava_trt-{llava_trt.__version__}-py3-none-any.whl" in README.read_text(encoding="utf-8")


def test_the_readme_lists_every_page():
    linked = re.findall(r"\((docs/[\w/-]+\.md)\)", README.read_text(encoding="utf-8"))
    assert {ROOT / path for path in linked} == set(MANUAL)


def test_type_checkers_see_the_same_public_names():
    [listed] = re.findall(r"__all__ = \[(.*?)\]", (ROOT / "llava_trt/__init__.pyi").read_text(), re.DOTALL)
    assert sorted(re.findall(r"\w+", listed)) == sorted(set(llava_trt.__all__) - {"__version__"})
