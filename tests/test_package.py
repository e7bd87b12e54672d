import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest

from tests.commands import ENVIRONMENT, ROOT


@pytest.mark.parametrize(
    ("modules", "allowed"),
    [
        (
            "samesum.core.scheduling.scheduler, samesum.core.model.checkpoint, samesum.testing.plugin, samesum.cli.app",
            [],
        ),
        ("samesum.jax_reference", ["jax"]),
        ("samesum.torch_backend.runtime.runner", ["torch"]),
    ],
)
def test_each_part_loads_only_its_own_framework(modules, allowed):
    program = f"import sys, {modules}; print(*(name for name in ('jax', 'torch', 'triton') if name in sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], env=ENVIRONMENT, text=True).split() == allowed


@pytest.mark.slow
def test_the_wheel_holds_one_package_that_runs_outside_the_checkout(tmp_path):
    source = shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=shutil.ignore_patterns(".*", "build"))
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True, capture_output=True
    )
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site := tmp_path / "site")
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["samesum"]
    assert len(list(site.rglob("*.py"))) == sum(
        name.endswith(".py") for _, _, names in os.walk(ROOT / "samesum", followlinks=True) for name in names
    )
    command = [sys.executable, "-m", "samesum", "score", "--prompt", "ab", "--device", "cpu", "--tp", "2"]
    assert b'"logprobs": [-' in subprocess.check_output(command, cwd=site)


@pytest.mark.slow
def test_a_gpu_target_finds_its_tests_when_it_already_has_a_record(tmp_path):
    (tmp_path / "gpu_tests_node.json").write_text("{}")
    settings = [f"GPU_PYTHON={sys.executable}", f"RECORDS={tmp_path}", "PYTEST_FLAGS=--collect-only"]
    assert "test_doctor.py::" in subprocess.check_output(["make", "test-gpu-node", *settings], cwd=ROOT, text=True)


def test_the_advice_for_lm_eval_installs_what_its_extra_does(samesum, monkeypatch):
    monkeypatch.setattr("samesum.cli.app.find_spec", lambda _: None)
    [requirement] = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["lm-eval"]
    status, _, err = samesum("lm-eval")
    assert status == 2 and f"pip install '{requirement}'" in err


def test_no_advice_names_an_extra_of_a_package_that_is_not_published():
    sources = [path for folder in (ROOT / "samesum").iterdir() for path in (folder, *folder.glob("**/*.py"))]
    texts = [path for path in (*sources, *ROOT.glob("*.md"), *ROOT.glob("docs/*.md")) if path.suffix in (".py", ".md")]
    assert ROOT / "samesum/core/errors.py" in texts
    assert [path for path in texts if re.search(r"install\W+samesum\[", path.read_text())] == []


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder) for path in paths}


@pytest.mark.slow
def test_the_sdist_has_all_tests_and_they_run_in_it(tmp_path):
    source = shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=shutil.ignore_patterns(".*", "build"))
    build = [sys.executable, "-m", "build", "--no-isolation", source]  # it makes the wheel from the sdist
    subprocess.run(build, check=True, capture_output=True)
    shutil.unpack_archive(next(source.glob("dist/*.tar.gz")), tmp_path / "unpacked")
    [unpacked] = (tmp_path / "unpacked").iterdir()
    for folder in ("tests", "docs", "papers", "samesum/core"):
        assert files_in(unpacked / folder) == files_in(source / folder)
    tests = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "tests/core/model/test_published_models.py",
        "tests/core/cost/test_cost.py",
    ]
    subprocess.run(tests, cwd=unpacked, check=True, capture_output=True)
