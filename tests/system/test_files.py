import fcntl

import pytest

from mstrain.errors import UsageError
from mstrain.runs.writer import holding
from mstrain.system.files import PARTIAL_FILES, replacing


def test_a_file_keeps_its_content_until_the_new_one_is_whole(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    with replacing(path, mode=0o600) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
        assert [each.read_bytes() for each in tmp_path.glob(PARTIAL_FILES)] == [b"new"]
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)


def test_a_run_of_0_2_0_and_a_new_one_exclude_each_other(tmp_path):
    def lock_as_0_2_0():
        fcntl.flock(metrics, fcntl.LOCK_EX | fcntl.LOCK_NB)

    with (tmp_path / "metrics.jsonl").open("a+b") as metrics:
        with holding(tmp_path), pytest.raises(BlockingIOError):
            lock_as_0_2_0()
        lock_as_0_2_0()
        with pytest.raises(UsageError, match="another run is using"), holding(tmp_path):
            pass
