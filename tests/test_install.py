"""The package as users get it, and the layering that keeps its parts apart."""

import ast
import shutil
import subprocess
import sys

import pytest

from tests.ranks import ENV, ROOT

PACKAGES = ("megapack", "parallel", "schedules")


def test_an_installed_wheel_trains_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in (*PACKAGES, "conf"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    wanted = {path.relative_to(source) for path in source.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--quiet"]
    subprocess.run([*pip, "--target", site, source], check=True, timeout=120)
    assert [path for path in wanted if not (site / path).exists() and not (site / "megapack" / path).exists()] == []

    small = ["train.steps=2", "data.context=128", "data.step_tokens=256", "wandb.mode=disabled", "run.dir=run"]
    environment = {**ENV, "PYTHONPATH": str(site)}
    subprocess.run([site / "bin" / "megapack", "train", *small], cwd=tmp_path, env=environment, check=True, timeout=120)
    assert len((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()) == 2


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [("schedules", {"torch", "megapack", "parallel"}), ("parallel", {"megapack", "schedules"})],
)
def test_the_lower_packages_stand_alone(package, forbidden):
    nodes = [node for path in (ROOT / package).glob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    imported |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert {name.split(".")[0] for name in imported} & forbidden == set()
