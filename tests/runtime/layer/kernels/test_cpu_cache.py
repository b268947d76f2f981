import importlib
import resource
from pathlib import Path

import numba
import pytest

from normfold.runtime.graph import neurons
from normfold.runtime.layer.kernels.cpu import tasks

SIGNATURE = (numba.int64,)


def double(x):
    return 2 * x


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def test_a_cache_that_works_is_used(cache):
    tasks.compile_cached(double, SIGNATURE)
    assert tasks.compile_cached(double, SIGNATURE).stats.cache_hits


def test_a_full_disk_does_not_stop_a_kernel(cache):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        kernel = tasks.compile_cached(double, SIGNATURE)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert kernel(4) == 8 and not list(cache.rglob("*.nbc"))


@pytest.mark.parametrize("spoil", [Path.touch, Path.mkdir], ids=["empty", "unreadable"])
def test_nor_does_a_cache_that_cannot_be_read(cache, spoil):
    tasks.compile_cached(double, SIGNATURE)
    [index] = cache.rglob("*.nbi")
    index.unlink()
    spoil(index)
    assert tasks.compile_cached(double, SIGNATURE)(4) == 8


def test_nor_does_having_no_folder_for_one(monkeypatch):
    def refuse(locator):
        raise PermissionError

    monkeypatch.setattr("numba.core.caching._CacheLocator.ensure_cache_path", refuse)
    assert tasks.compile_cached(double, SIGNATURE)(4) == 8


def test_the_fingerprint_follows_imports_through_packages(tmp_path, monkeypatch):
    sources = {
        "kit/__init__.py": "",
        "kit/kernel.py": "import math\nfrom kit import table",
        "kit/table/__init__.py": "from kit.table.rows import ROWS",
        "kit/table/rows.py": "ROWS = 1",
    }
    (tmp_path / "kit/table").mkdir(parents=True)
    for name, text in sources.items():
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("kit.kernel")

    assert set(tasks.source_files("kit.kernel")) == {tmp_path / name for name in sources}
    assert Path(neurons.__file__) in tasks.source_files(tasks.__name__)
