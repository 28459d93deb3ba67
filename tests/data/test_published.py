"""MNIST's and CIFAR's formats, and downloading them from a server of the test's own."""

import gzip
import hashlib
import io
import struct
import tarfile
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mstrain.data import Cifar10, Cifar100, FashionMnist, Mnist
from mstrain.data.io.download import Published, download
from mstrain.data.io.idx import read_idx
from mstrain.errors import RunError, UsageError
from tests.data.helpers import allocating_under, assert_same_data, mutations

GREY = np.random.default_rng(0).integers(256, size=(3, 4, 5), dtype=np.uint8)
COLOUR = np.random.default_rng(0).integers(256, size=(2, 3, 32, 32), dtype=np.uint8)


def idx(values, shape=None):
    shape = shape or values.shape
    return struct.pack(f">4B{len(shape)}I", 0, 0, 8, len(shape), *shape) + values.tobytes()


def mnist_files(ending="", pack=bytes):
    contents = {"images-idx3": idx(GREY), "labels-idx1": idx(np.uint8([9, 0, 4]))}
    return {
        f"{part}-{name}-ubyte{ending}": pack(content)
        for part in ("train", "t10k")
        for name, content in contents.items()
    }


def records(*labels):
    return b"".join(
        bytes(each) + image.tobytes() for each, image in zip(labels, COLOUR, strict=True)
    )


CIFAR10 = {
    **{f"data_batch_{number}.bin": records([number], [0]) for number in range(1, 6)},
    "test_batch.bin": records([9], [8]),
    "batches.meta.txt": "\r\n".join("abcdefghij").encode() + b"\n\n",
}


def written(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def published(name, content):
    return Published(name, len(content), hashlib.sha256(content).hexdigest())


@pytest.fixture
def server(monkeypatch):
    """Serves its `files`. A tuple of pieces is sent over and over."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.requests.append(self.path)
            if (content := self.server.files.get(self.path[1:])) is None:
                return self.send_error(404)
            self.send_response(200)
            self.end_headers()
            with suppress(ConnectionError):
                while isinstance(content, tuple):
                    self.wfile.writelines(content)
                self.wfile.write(content)
            return None

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        http.files, http.requests, http.url = {}, [], f"http://127.0.0.1:{http.server_port}/"
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        yield http
        http.shutdown()


@pytest.mark.parametrize("files", [mnist_files(), mnist_files(".gz", gzip.compress)])
def test_idx_files_are_read_packed_or_not(tmp_path, files):
    data = FashionMnist(written(tmp_path, files)).load(0)
    assert_array_equal(data.eval.inputs, GREY[:, None])
    assert [data.class_names[label] for label in data.train.labels] == [
        "Ankle boot",
        "T-shirt/top",
        "Coat",
    ]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (idx(np.uint8([1, 2])), "has 3 images, but .* has 2 labels"),
        (idx(np.uint8([1, 2, 10])), "sample 3 of .* has the label 10"),
        (idx(GREY), "not an IDX file"),
        (b"", "get the file again"),
    ],
)
def test_wrong_idx_files_are_named(tmp_path, labels, message):
    written(tmp_path, mnist_files() | {"t10k-labels-idx1-ubyte": labels})
    with pytest.raises(UsageError, match=message):
        Mnist(tmp_path).load(0)


@pytest.mark.parametrize("shape", [(1000, 1000, 1000), (2**32 - 1,) * 3, (1, 1, 1), (0, 4, 5)])
def test_an_idx_header_that_lies_allocates_nothing(tmp_path, shape):
    (tmp_path / "lie.gz").write_bytes(gzip.compress(idx(GREY, shape)))
    with allocating_under(1 << 22), pytest.raises(UsageError, match="bytes"):
        read_idx(tmp_path / "lie.gz", 3)


@pytest.mark.parametrize(("name", "pack"), [("plain", bytes), ("packed.gz", gzip.compress)])
def test_fuzzed_idx_is_refused_or_read_as_it_stands(tmp_path, name, pack):
    refused = 0
    for content in mutations(pack(idx(GREY)), 300, head=16):
        (tmp_path / name).write_bytes(content)
        try:
            values = read_idx(tmp_path / name, 3)
        except UsageError:
            refused += 1
        else:
            assert idx(values) == (content if pack is bytes else idx(GREY))
    assert 100 < refused < 300


def test_cifar10_is_read_from_its_folder_or_the_one_above(tmp_path):
    data = Cifar10(written(tmp_path / "cifar-10-batches-bin", CIFAR10)).load(0)
    assert data.train.labels.tolist() == [1, 0, 2, 0, 3, 0, 4, 0, 5, 0]
    assert_array_equal(data.eval.inputs, COLOUR)
    assert (data.class_names, data.full_scale) == (tuple("abcdefghij"), 255)
    assert_same_data(Cifar10(tmp_path).load(0), data)


def test_cifar100_has_the_fine_labels(tmp_path):
    content = records([19, 99], [3, 42])
    data = Cifar100(written(tmp_path, {"train.bin": content, "test.bin": content})).load(0)
    assert (data.train.labels.tolist(), data.classes) == ([99, 42], 100)
    assert_array_equal(data.train.inputs, COLOUR)


def test_cifars_pickles_are_refused(tmp_path):
    with pytest.raises(UsageError, match=r"binary version.*pickles"):
        Cifar10(written(tmp_path, {"data_batch_1": b"\x80\x02"})).load(0)


def test_fuzzed_cifar_is_refused_or_read_as_it_stands(tmp_path):
    refused = 0
    for content in mutations(CIFAR10["test_batch.bin"], 100, head=2):
        try:
            test = Cifar10(written(tmp_path, CIFAR10 | {"test_batch.bin": content})).load(0).eval
        except UsageError:
            refused += 1
        else:
            rows = np.column_stack([test.labels, test.inputs.reshape(len(test), -1)])
            assert (rows.astype(np.uint8).tobytes(), test.labels.max() < 10) == (content, True)
    assert 30 < refused < 100


def test_files_are_downloaded_once_and_again_if_damaged(server, cache):
    server.files = mnist_files(".gz", gzip.compress)

    class Served(Mnist):
        base_url, files = server.url, tuple(published(*each) for each in server.files.items())

    data = Served().load(0)
    assert_same_data(Served().load(0), data)
    assert len(server.requests) == 4
    (cache / "mnist" / Served.files[0].name).write_bytes(b"damaged")
    assert_same_data(Served().load(0), data)
    assert len(server.requests) == 5


@pytest.mark.parametrize(
    ("sent", "message"),
    [(b"wrong", "checksum"), (b"rig", "checksum"), ((b"right" * 999,), "checksum"), (None, "404")],
)
def test_a_bad_download_leaves_nothing(server, tmp_path, sent, message):
    server.files["file"] = sent
    with pytest.raises(RunError, match=message):
        download(published("file", b"right"), server.url, tmp_path)
    assert not list(tmp_path.iterdir())


def test_an_archive_is_unpacked_within_its_folder(server, cache, tmp_path):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as members:
        link = tarfile.TarInfo("test_batch.bin")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "linked")
        members.addfile(link)
        for name, content in (CIFAR10 | {"unasked": b"!"}).items():
            member = tarfile.TarInfo(f"../../{name}")
            member.size = len(content)
            members.addfile(member, io.BytesIO(content))
    server.files["cifar.tar.gz"] = packed.getvalue()

    class Served(Cifar10):
        base_url, archive = server.url, published("cifar.tar.gz", packed.getvalue())

    assert_array_equal(Served().load(0).eval.inputs, COLOUR)
    files = {path for path in tmp_path.rglob("*") if not path.is_dir()}
    assert files == {cache / "cifar10" / name for name in [*CIFAR10, "cifar.tar.gz"]}
    assert len(Served(cache / "cifar10" / "cifar.tar.gz").load(0).train) == 10
    assert len(server.requests) == 1
    with pytest.raises(UsageError, match="checksum"):
        Cifar10(cache / "cifar10" / "cifar.tar.gz").load(0)
