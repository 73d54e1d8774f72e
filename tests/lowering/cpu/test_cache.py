"""A damaged entry of the kernel cache is rebuilt. A script stands in for the compiler, which takes long."""

import errno
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from attnpass import AttnpassWarning, compat
from attnpass.lowering.cpu import build

CONTENT = b"a library" * 1000
DAMAGE = {
    "cut off": lambda library: library.write_bytes(CONTENT[:100]),
    "empty": lambda library: library.write_bytes(b""),
    "zeroed": lambda library: library.write_bytes(bytes(len(CONTENT))),
    "missing": Path.unlink,
    "no checksum": lambda library: library.with_suffix(".sha256").unlink(),
    "garbled checksum": lambda library: library.with_suffix(".sha256").write_bytes(b"\xff"),
}


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """Gives the number of builds so far. A build into a folder named `full` fails."""
    log = tmp_path / "log"
    script = f"""
import sys
if "/full/" in sys.argv[-1]: sys.exit("error: No space left on device")
open({str(log)!r}, "a").write("x")
open(sys.argv[-1], "wb").write({CONTENT!r})
"""
    monkeypatch.setattr(compat, "cpp_compiler", lambda: [sys.executable, "-c", script])
    monkeypatch.setenv("ATTNPASS_CACHE_DIR", str(tmp_path / "cache"))
    return lambda: len(log.read_text())


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt_once(damage, builds):
    library = build.built_library([])
    assert (build.built_library([]), builds()) == (library, 1)
    DAMAGE[damage](library)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: build.built_library([]).read_bytes(), range(4))) == {CONTENT}
    assert builds() == 2


def test_a_full_disk_builds_elsewhere_and_caches_nothing(builds, tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNPASS_CACHE_DIR", str(tmp_path / "full"))
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=0))
    with pytest.warns(AttnpassWarning, match=f"Errno {errno.ENOSPC}"):
        assert build.built_library([]).read_bytes() == CONTENT
    assert not list((tmp_path / "full").glob("*.so"))


def test_a_cache_folder_that_cannot_be_made(builds, tmp_path):
    (tmp_path / "cache").write_text("a file")
    with pytest.warns(AttnpassWarning, match="cannot be written"):
        assert build.built_library([]).read_bytes() == CONTENT
