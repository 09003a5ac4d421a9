import pkgutil
import re
from pathlib import Path

import pytest

import pocketfed
from pocketfed.commands.demo import QUICKSTART
from pocketfed.core.records import plain

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_every_name_that_the_docs_and_docstrings_give_exists():
    folders = "app", "broker", "edge_client", "models", "tff_pipeline", "examples"
    files = [*PAGES, *(file for folder in folders for file in (ROOT / folder).rglob("*.py"))]
    text = re.sub(r"(?m)^ *(from|import) pocketfed\S*", "", "\n".join(file.read_text() for file in files))
    names = set(re.findall(r"(?<![\w./-])pocketfed(?:\.\w+)+", text))
    assert "pocketfed.Predictor" in names
    for name in names:
        pkgutil.resolve_name(name)


def test_the_emqx_recipe_checks_passwords_and_denies_by_default():
    (config,) = re.findall(r"```hocon\n(.*?)```", (ROOT / "docs" / "deployment.md").read_text(), re.S)
    assert re.search(r"^authentication = .*password_based.*user_id_type = username", config, re.M)
    assert "no_match = deny" in config


def test_no_command_expects_mosquitto_on_the_path():
    assert [page.name for page in PAGES if re.search(r"^mosquitto ", page.read_text(), re.M)] == []


def test_every_setting_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    keys = [key for table in plain(pocketfed.read_experiment(QUICKSTART).settings).values() for key in table]
    assert [key for key in keys if not re.search(rf"`{key}\b|^{key} = ", manual, re.M)] == []


def test_the_python_pages_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "experiment.toml").write_text(
        (QUICKSTART / "experiment.toml").read_text().replace("= 1.0", "= 0.1")
    )
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.S)), {})
    losses = [float(line) for line in capsys.readouterr().out.splitlines()[-3:]]
    assert losses[2] < losses[0]
