import os

import pytest

from seqtrain.io import cache, files

DAMAGE = {
    "cut": lambda path: os.truncate(path, 3),
    "overwritten": lambda path: path.write_bytes(b"x" * path.stat().st_size),
    "removed": os.remove,
}


@pytest.fixture(params=DAMAGE)
def damage(request):
    def apply(path):
        DAMAGE[request.param](path)
        cache._crc32.cache_clear()  # as in a new process

    return apply


@pytest.mark.parametrize("name", ["a", "checksums.json"])
def test_a_folder_is_built_once_and_again_after_damage(tmp_path, damage, name):
    builds = []

    def build(new):
        builds.append((new / "a").write_bytes(b"content"))

    for _ in range(2):
        folder = cache.built_folder(tmp_path / "cached", build)
    assert len(builds) == 1
    damage(folder / name)
    for _ in range(2):
        assert (cache.built_folder(folder, build) / "a").read_bytes() == b"content"
    assert len(builds) == 2 and os.listdir(tmp_path) == ["cached"]


@pytest.mark.parametrize("name", ["files/a", "versions.json"])
def test_a_damaged_copy_of_remote_data_is_fetched_again(tmp_path, impatient, damage, name):
    url = f"memory://{tmp_path.name}/a"
    files.write_bytes(url, b"content")
    damage(cache.local_file(url).parents[1] / name)
    assert cache.local_file(url).read_bytes() == b"content"
