import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnpass
from attnpass import config
from tests.harness import Compiled, qkv

FILE = 'kernels = ["sdpa"]\n\nstrict = true\n'


@pytest.fixture(autouse=True)
def _own_defaults(monkeypatch):
    monkeypatch.setattr(config, "_defaults", {})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": []}, "Unknown option 'kernel'. Did you mean 'kernels'?"),
        ({"max_autotun": True}, "Did you mean 'max_autotune'?"),
        ({"passes": ["causal_flags"]}, "Unknown pass 'causal_flags'. Did you mean 'causal_flag'?"),
        ({"kernels": ["sliced"]}, "Unknown kernel 'sliced'. Did you mean 'sliced_sdpa'?"),
        ({"target": "CUDA"}, "Did you mean 'cuda'?"),
        ({"compiler": "inducter"}, "Did you mean 'inductor'?"),
        ({"compiler": "attnpass"}, "cannot be attnpass itself"),
        ({"passes": "default"}, "Option 'passes' takes a list"),
        ({"strict": "yes"}, "Option 'strict' takes true or false"),
        ({"dump_dir": 3}, "Option 'dump_dir' takes a path"),
        ({"dump_dir": f"{__file__}/below"}, "Cannot write to the dump_dir"),
        ({"config": "absent.toml"}, "Cannot use the config file absent.toml"),
        ({"max_autotune": "yes"}, "Inductor's option 'max_autotune' takes a value of type bool, not 'yes'"),
        ({"max_autotune": "yes", "compiler": "eager"}, "'max_autotune' takes a value of type bool"),
        ({"cpp.simdlen": "wide"}, "'cpp.simdlen' takes a value of type int"),
        ({"zzz": 1}, "Unknown option 'zzz'. attnpass has: compiler, config"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(Exception, match=f"ConfigError: .*{re.escape(message)}"):
        torch.compile(lambda x: x + 1, backend="attnpass", options=options)(torch.ones(1))


@pytest.mark.parametrize(
    "text", [FILE, "\ufeff" + FILE, FILE.replace("\n", "\r\n"), f'[project]\nname = "x"\n[tool.attnpass]\n{FILE}']
)
def test_files_as_editors_save_them(text, tmp_path):
    (tmp_path / "settings.toml").write_bytes(text.encode())
    assert config.resolve({"config": tmp_path / "settings.toml"}) == config.Config(kernels=("sdpa",), strict=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"Strict = true", "Did you mean 'strict'"),
        (b"strict = True", "line 1"),
        (FILE.encode("utf-16"), "utf-8"),
        (b"[tool.other]", r"no \[tool.attnpass\]"),
        (b"tool = 3", r"no \[tool.attnpass\]"),
        (b"[attnpass]\nstrict = true", r"Unknown table \[attnpass\]"),
        (b"strict = true\n[tool.attnpass]", "'strict' stands outside"),
        (rb'dump_dir = "C:\temp\new"', "forward slashes"),
        (b'triton.cudagraphs = "no"', "'triton.cudagraphs' takes a value of type bool"),
        (b'config = "other.toml"', "cannot name another"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(content, message, tmp_path):
    (tmp_path / "settings.toml").write_bytes(content)
    with pytest.raises(attnpass.ConfigError, match=f"settings.toml.*{message}"):
        config.resolve({"config": tmp_path / "settings.toml"})


def test_a_file_that_names_the_kernels_of_0_1_0_opens_whole(tmp_path):
    (tmp_path / "old.toml").write_text('kernels = ["varlen", "flex", "sdpa"]\ntarget = "cuda"')
    found = config.resolve({"config": tmp_path / "old.toml"})
    assert (found.kernels, found.target) == (("gpu_flash", "flex", "sdpa"), "cuda")


def test_a_missing_file_is_traced_to_the_environment(monkeypatch):
    monkeypatch.setenv("ATTNPASS_CONFIG", "absent.toml")
    with pytest.raises(attnpass.ConfigError, match=r"absent.toml \(from ATTNPASS_CONFIG\).*No such file"):
        config.resolve({})


def test_a_wrong_type_is_reported_where_it_is_set():
    with pytest.raises(attnpass.ConfigError, match="max_autotune"):
        attnpass.set_defaults(strict=True, max_autotune="yes")
    with pytest.raises(attnpass.ConfigError, match="max_autotune"), attnpass.use(max_autotune=1):
        pass
    assert config.in_force() == {}


def test_inductors_own_defaults_pass_our_check_of_types():
    defaults = torch._inductor.config.get_config_copy()
    assert len(config.checked(defaults)) == len(defaults)


def test_layers_merge_key_by_key_and_none_gives_the_default(tmp_path):
    (tmp_path / "settings.toml").write_text(FILE + 'max-autotune = true\ndump-dir = "here"')
    attnpass.set_defaults(config=tmp_path / "settings.toml", target="mps")
    assert config.resolve({}).inductor == {"max_autotune": True}
    with attnpass.use(strict=None, max_autotune=None):
        merged = config.resolve({"compiler": "eager"})
    assert merged == config.Config(kernels=("sdpa",), target="mps", compiler="eager", dump_dir=tmp_path / "here")


def test_each_layer_overrides_the_one_below(tmp_path, monkeypatch):
    (tmp_path / "settings.toml").write_text('dump_dir = "file"')
    monkeypatch.setenv("ATTNPASS_CONFIG", str(tmp_path / "settings.toml"))
    assert config.resolve({}).dump_dir == tmp_path / "file"
    monkeypatch.setenv("ATTNPASS_DUMP_DIR", "environment")
    assert config.resolve({}).dump_dir == Path("environment")
    attnpass.set_defaults(dump_dir="defaults")
    assert config.resolve({}).dump_dir == Path("defaults")
    with attnpass.use(dump_dir="use"):
        assert config.resolve({}).dump_dir == Path("use")
        assert config.resolve({"dump_dir": "options"}).dump_dir == Path("options")
    attnpass.set_defaults(dump_dir=None)
    assert config.resolve({}).dump_dir == Path("environment")


def test_use_is_per_thread_and_survives_an_exception():
    with pytest.raises(KeyError), attnpass.use(strict=True), ThreadPoolExecutor(1) as pool:
        assert config.resolve({}).strict
        assert not pool.submit(config.resolve, {}).result().strict
        raise KeyError
    assert not config.resolve({}).strict


def test_a_compiled_function_follows_the_settings_in_force():
    compiled, inputs = Compiled(lambda *x: sdpa(*x, is_causal=True)), qkv()
    native = compiled(*inputs)
    with attnpass.use(kernels=["sliced_sdpa"]):
        scoped = compiled(*inputs)
    assert torch.equal(compiled(*inputs), native)
    attnpass.set_defaults(kernels=["sliced_sdpa"])
    assert torch.equal(compiled(*inputs), scoped)
    assert not torch.equal(scoped, native)
    assert [site.kernel for site in compiled.sites] == ["cpu_flash", "sliced_sdpa"]
