"""Files that are in use while they are locked, replaced or evicted, and the pages under them."""

import mmap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from devices.cache import DiskCache
from devices.system import mappings
from devices.system.files import open_to_read, read_at
from devices.system.locks import lock_file, locked_file
from engine.errors import ModelError
from engine.files.folder import check_location
from engine.files.mapped import MappedFile
from engine.files.writing import replacing
from tests.systems import WINDOWS

DATA = np.random.default_rng(0).bytes(2 << 20)


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "a modèle 模型.bin").write_bytes(DATA)
    return path


def test_threads_read_one_descriptor_at_their_own_offsets(path):
    offsets = [*range(0, len(DATA), 9973), len(DATA), 1 << 33]
    with open_to_read(path) as file, ThreadPoolExecutor(4) as pool:
        pieces = pool.map(lambda offset: read_at(file.fileno(), 20_000, offset), offsets)
        assert list(pieces) == [DATA[offset : offset + 20_000] for offset in offsets]


def test_a_mapped_file_is_replaced_and_its_reader_keeps_the_old_one(path):
    mapped = (held := MappedFile(path)).array()
    with replacing(path) as file:
        file.write(b"new")
    assert path.read_bytes() == b"new" and mapped.tobytes() == held.read(0, held.size) == DATA
    del held, mapped
    with replacing(path) as file:
        file.write(b"newer")
    assert list(path.parent.iterdir()) == [path]


def test_a_lock_keeps_out_other_lockers_and_no_reader(path):
    with open_to_read(path) as other:
        with locked_file(path):
            with pytest.raises(BlockingIOError):
                lock_file(other.fileno(), wait=False)
            assert other.read() == DATA
        lock_file(other.fileno(), wait=False)


def test_the_cache_keeps_its_limit_when_files_cannot_be_removed(tmp_path, monkeypatch):
    cache, unlink = DiskCache(tmp_path, limit=10_000), Path.unlink

    def refuse_blobs(path, **options):
        if path.suffix == ".blob":
            raise PermissionError
        unlink(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", refuse_blobs)
        for key in "abcd":
            with cache.writing(key) as file:
                file.write(bytes(4000))
        assert cache.usage() == 8000
    cache.put("later", bytes(4000))
    assert cache.get("later") and cache.usage() <= cache.limit


@pytest.mark.parametrize("location", ["/data", *["\\data", "C:data", "a\\..\\..\\b"] * WINDOWS])
def test_no_form_of_path_leads_out_of_a_models_folder(location):
    with pytest.raises(ModelError, match="outside"):
        check_location(location)


@pytest.mark.parametrize("page", {mmap.PAGESIZE, 16 << 10})
def test_discarding_spares_the_pages_that_a_block_shares(monkeypatch, page):
    monkeypatch.setattr(mmap, "PAGESIZE", page)
    block = mappings.untouched(8 * page)
    block = block[-block.ctypes.data % page :]
    block.fill(7)
    mappings.discard(block.ctypes.data + 1, 4 * page - 2, small_pages=True)
    assert (block[:page] == 7).all() and (block[3 * page :] == 7).all()
    block.fill(9)
    assert (block == 9).all()


def test_dropped_pages_are_read_again(path):
    mapped = MappedFile(path).array()
    assert mapped.tobytes() == DATA
    mappings.drop_pages([mapped[5:]])
    assert mapped.tobytes() == DATA
