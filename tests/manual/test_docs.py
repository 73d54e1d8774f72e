import pytest

import attnpass
from attnpass import config
from attnpass.passes import BUILT_IN
from tests.support.extensions import _unregistered  # noqa: F401
from tests.support.pages import NPU_PASSES, PAGES, ROOT, blocks, check_pass_section, pass_sections

WITH_SAMPLES = [page for page in PAGES if blocks(page.read_text(encoding="utf-8"), "python")]


@pytest.mark.parametrize("compiler", ["eager", pytest.param(None, marks=pytest.mark.slow, id="default")])
@pytest.mark.parametrize("page", WITH_SAMPLES, ids=lambda page: page.name)
def test_the_samples_run(page, compiler, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    attnpass.set_defaults(compiler=compiler)
    namespace = {"__name__": "__main__"}
    for code in blocks(page.read_text(encoding="utf-8"), "python"):
        exec(compile(code, page, "exec"), namespace)


def test_the_sample_config_file_is_valid(tmp_path):
    (sample,) = blocks((ROOT / "docs" / "options.md").read_text(encoding="utf-8"), "toml")
    (tmp_path / "pyproject.toml").write_text(sample)
    expected = config.Config(
        kernels=("sliced_sdpa",), dump_dir=tmp_path / "dumps", inductor={"triton.cudagraphs": False}
    )
    assert config.resolve({"config": tmp_path / "pyproject.toml"}) == expected


def test_the_page_of_passes_has_each_one_in_order():
    assert tuple(pass_sections()[1]) == BUILT_IN


@pytest.mark.parametrize("name", [name for name in BUILT_IN if name not in NPU_PASSES])
def test_before_and_after_are_what_happens(name):
    check_pass_section(name, kernels=["sdpa"])
