"""The manual's examples and the notebooks run as written."""

import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner
from conftest import thorough

import jaxlimits as jl
from jaxlimits.cli.main import commands

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

pytestmark = thorough


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
        assert (page.parent / target).exists()
    for example in jl.examples.DATA.iterdir():
        (tmp_path / example.name).write_bytes(example.read_bytes())
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks(page, "python")), {})
    for line in "".join(blocks(page, "console")).splitlines():
        if line.startswith("$ jaxlimits "):
            result = CliRunner().invoke(
                commands,
                [*shlex.split(line, comments=True)[2:], "--no-cache"],
                catch_exceptions=False,
            )
            assert result.exit_code == 0, result.output


def test_every_public_name_and_command_is_documented():
    api, manual = ((ROOT / "docs" / name).read_text() for name in ("api.md", "command-line.md"))
    assert [name for name in jl.__all__ if not re.search(rf"`{name}\b", api)] == []
    options = {p.opts[0] for command in commands.commands.values() for p in command.params} - {
        "files"
    }
    assert [name for name in (*commands.commands, *options) if name not in manual] == []


@pytest.mark.parametrize(
    "path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem
)
def test_notebook(path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
    notebook = nbclient.execute(nbformat.read(path, as_version=4), timeout=600)
    assert any(
        "image/png" in output.get("data", {})
        for cell in notebook.cells
        for output in cell.get("outputs", ())
    )
