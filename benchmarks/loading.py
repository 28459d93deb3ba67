"""Time every data source, small and large, beside pandas, NumPy or PyTorch's DataLoader.

    python benchmarks/loading.py [CASE...] --python ~/peers/bin/python

The files are generated. Each measurement is a fresh process, forked after the imports. The peers
may live in another environment, which --python names. Prints a Markdown table of milliseconds.
"""

import argparse
import gzip
import json
import multiprocessing
import random
import struct
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import NamedTuple

import numpy as np
from PIL import Image

BATCH_SIZE = 64
IMPORTS = {
    "mstrain": [
        "mstrain.data.batches",
        "mstrain.data.tables.loading",
        "mstrain.backends.cpu.machine",
    ],
    "peer": ["pandas", "torch"],
}
WORDS = np.array(["north", "south", "east", "west", "middle"])


# Each of these writes `count` samples into a folder, and returns the source's keys.


def packaged_digits(folder, count):
    from mstrain.data.sources.digits import TABLE

    (folder / TABLE.name).write_bytes(TABLE.read_bytes())
    return {}


def random_keys(folder, count):
    return {"samples": count, "input_shape": [784], "classes": 10}


def write_mnist(folder, count):
    """Packed, and four fifths black as digits are."""
    for part, rows in ("train", count), ("t10k", count // 6):
        images = pixels(rows, 28, 28) * (np.arange(28) < 6)
        for name, values in ("images-idx3", images), ("labels-idx1", pixels(rows) % 10):
            header = struct.pack(f">4B{values.ndim}I", 0, 0, 8, values.ndim, *values.shape)
            packed = gzip.compress(header + values.tobytes(), 1)
            (folder / f"{part}-{name}-ubyte.gz").write_bytes(packed)
    return {"path": str(folder)}


def write_cifar(folder, count, label_bytes):
    train = [f"data_batch_{n}" for n in range(1, 6)] if label_bytes == 1 else ["train"]
    test = "test_batch" if label_bytes == 1 else "test"
    for name, rows in (dict.fromkeys(train, count // len(train)) | {test: count // 5}).items():
        records = pixels(rows, label_bytes + 3072)
        records[:, :label_bytes] %= 10
        records.tofile(folder / f"{name}.bin")
    return {"path": str(folder)}


def write_table(folder, count, numbers, texts):
    import pyarrow as pa
    import pyarrow.csv

    generator, path = np.random.default_rng(0), str(folder / "table.csv")
    columns = {f"x{i}": generator.normal(0, 10, count).round(4) for i in range(numbers)}
    columns |= {f"t{i}": generator.choice(WORDS, count) for i in range(texts)}
    columns["y"] = generator.choice(WORDS[:3], count)
    pyarrow.csv.write_csv(pa.table(columns), path, pyarrow.csv.WriteOptions(quoting_style="none"))
    return {"path": path, "label": "y"}


def write_arrays(folder, count, archive=False, images=False):
    x = pixels(count, 3, 32, 32) if images else pixels(count, 100).astype(np.float32)
    y = pixels(count).astype(np.int64) % 10
    if archive:
        np.savez(folder / "data.npz", x=x, y=y)
    else:
        np.save(folder / "x.npy", x)
        np.save(folder / "y.npy", y)
    return {"path": str(folder / "data.npz" if archive else folder), "eval_fraction": 0}


def write_text(folder, count):
    """`count` windows of 64 characters."""
    (pixels(64 * count + 1) % 95 + 32).tofile(folder / "text.txt")
    return {"path": str(folder / "text.txt"), "context": 64, "eval_fraction": 0}


def write_images(folder, count, ending, stored, side):
    """Blurred noise, which packs about as a photo does. 32 distinct files are copied."""
    generator, originals = np.random.default_rng(0), []
    for index in range(count):
        path = folder / f"class{index % 4}" / f"{index}.{ending}"
        path.parent.mkdir(parents=True, exist_ok=True)
        if index < 32:
            noise = generator.integers(
                256, size=(stored[1] // 6, stored[0] // 6, 3), dtype=np.uint8
            )
            Image.fromarray(noise).resize(stored).save(path, quality=90)
            originals.append(path.read_bytes())
        else:
            path.write_bytes(originals[index % 32])
    return {"path": str(folder), "size": side, "eval_fraction": 0}


def pixels(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


# Each of these loads the data, and returns a function that gives an epoch's batches.


def with_mstrain(case, keys):
    from mstrain.core.registry import registered
    from mstrain.data.batches import training_batches

    dataset = registered("source")[case.source](**keys).load_for(0, True)
    augmentations = [registered("augmentation")[name]() for name in case.augment]
    return partial(training_batches, dataset, augmentations, BATCH_SIZE, 0)


def shuffled(x, y, epoch):
    order = np.random.default_rng(epoch).permutation(len(x))
    for start in range(0, len(x), BATCH_SIZE):
        rows = order[start : start + BATCH_SIZE]
        yield x[rows], y[rows]


def numpy_digits(folder, keys):
    table = np.loadtxt(next(folder.iterdir()), np.uint8, delimiter=",")
    train = table[np.arange(len(table)) % 5 > 0]
    return partial(shuffled, train[:, :-1], train[:, -1])


def numpy_random(folder, keys):
    generator = np.random.default_rng(0)
    x = generator.standard_normal((keys["samples"], *keys["input_shape"]), np.float32)
    return partial(shuffled, x, generator.integers(keys["classes"], size=len(x)))


def numpy_mnist(folder, keys):
    files = {each.name: gzip.decompress(each.read_bytes()) for each in folder.iterdir()}
    x = np.frombuffer(files["train-images-idx3-ubyte.gz"], np.uint8, offset=16)
    y = np.frombuffer(files["train-labels-idx1-ubyte.gz"], np.uint8, offset=8)
    return partial(shuffled, x.reshape(-1, 1, 28, 28), y)


def numpy_cifar(folder, keys, label_bytes):
    files = {each.stem: np.fromfile(each, np.uint8) for each in folder.iterdir()}
    records = np.concatenate([each for name, each in files.items() if "test" not in name])
    records = records.reshape(-1, label_bytes + 3072)
    return partial(shuffled, records[:, label_bytes:], records[:, label_bytes - 1])


def numpy_arrays(folder, keys):
    if keys["path"].endswith(".npz"):
        return partial(shuffled, *np.load(keys["path"]).values())
    return partial(shuffled, np.load(folder / "x.npy"), np.load(folder / "y.npy"))


def numpy_text(folder, keys):
    codes = np.frombuffer(Path(keys["path"]).read_text("utf-8").encode("utf-32-le"), "<u4")
    tokens = (np.cumsum(np.bincount(codes) > 0, dtype=np.int32) - 1)[codes]
    return partial(shuffled, *(each.reshape(-1, 64) for each in (tokens[:-1], tokens[1:])))


def pandas_table(folder, keys):
    import pandas

    frame = pandas.read_csv(keys["path"])

    @cache
    def prepared():
        x = pandas.get_dummies(frame.drop(columns="y")).to_numpy(np.float32)
        x, y = (x - x.mean(0)) / x.std(0), pandas.factorize(frame["y"])[0]
        train = np.arange(len(x)) % 5 > 0
        return x[train], y[train]

    return lambda epoch: shuffled(*prepared(), epoch)


def torch_images(folder, keys, workers, random_crops=False):
    """One Pillow resize from a box, and bytes in the batch. A JPEG is decoded at its full size."""
    import torch

    paths, size = sorted(folder.glob("*/*")), keys["size"]

    def sample(index):
        image = Image.open(paths[index]).convert("RGB")
        side = min(image.size) * (random.uniform(0.1, 1) ** 0.5 if random_crops else 1)
        left, top = ((n - side) * (random.random() if random_crops else 0.5) for n in image.size)
        box = (left, top, left + side, top + side)
        image = image.resize((size, size), Image.Resampling.BILINEAR, box)
        if random_crops and random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)
        return pixels, int(paths[index].parent.name[-1])

    return data_loader(sample, len(paths), workers)


def torch_augmented(folder, keys, workers, mixed=False):
    """Each image on its own, as torchvision's transforms work."""
    import torch
    from torch.nn import functional

    x, y = (torch.from_numpy(np.load(folder / name)) for name in ("x.npy", "y.npy"))

    def shifted(index):
        top, left = random.randrange(9), random.randrange(9)
        image = functional.pad(x[index], [4] * 4)[:, top : top + 32, left : left + 32]
        return image.flip(2) if random.random() < 0.5 else image, y[index]

    def stretched(index):
        image = functional.interpolate(x[index][None, :, *box(32)], (32, 32), mode="bilinear")[0]
        if random.random() < 0.5:
            image[:, *box(18)] = image.float().mean((1, 2), keepdim=True)
        return image, y[index]

    def box(longest):
        side = random.randint(9, longest)
        return [slice(start, start + side) for start in random.choices(range(33 - side), k=2)]

    def mixup(samples):
        (images, labels), share = (
            torch.utils.data.default_collate(samples),
            random.betavariate(0.2, 0.2),
        )
        both = images.float(), functional.one_hot(labels, 10).float()
        return [each.flip(0).lerp_(each, share) for each in both]

    return data_loader(stretched if mixed else shifted, len(x), workers, mixup if mixed else None)


def data_loader(sample, count, workers, collate=None):
    from torch.utils.data import DataLoader

    class Samples:
        __getitem__ = staticmethod(sample)

        def __len__(self):
            return count

    parallel = {"persistent_workers": True, "multiprocessing_context": "fork"} if workers else {}
    loader = DataLoader(
        Samples(), BATCH_SIZE, shuffle=True, num_workers=workers, collate_fn=collate, **parallel
    )
    return lambda epoch: loader


class Case(NamedTuple):
    source: str
    sizes: tuple[int, ...]
    write: Callable
    peer_name: str
    peer: Callable
    augment: tuple[str, ...] = ()


def cifar_case(source, label_bytes):
    write, peer = (partial(each, label_bytes=label_bytes) for each in (write_cifar, numpy_cifar))
    return Case(source, (1000, 50_000), write, "NumPy", peer)


def table_case(numbers, texts):
    write = partial(write_table, numbers=numbers, texts=texts)
    return Case("csv", (1000, 1_000_000), write, "pandas", pandas_table)


def arrays_case(archive):
    write = partial(write_arrays, archive=archive)
    return Case("arrays", (1000, 300_000), write, "NumPy", numpy_arrays)


def folder_case(sizes, ending, stored, side, augment=()):
    write = partial(write_images, ending=ending, stored=stored, side=side)
    peer = partial(torch_images, random_crops=bool(augment))
    return Case("image_folder", sizes, write, "DataLoader", peer, augment)


def augment_case(*augment):
    peer = partial(torch_augmented, mixed="mixup" in augment)
    write = partial(write_arrays, images=True)
    return Case("arrays", (500, 10_000), write, "DataLoader", peer, augment)


CASES = {
    "digits": Case("digits", (1797,), packaged_digits, "NumPy", numpy_digits),
    "random": Case("random", (1000, 30_000), random_keys, "NumPy", numpy_random),
    "mnist": Case("mnist", (1200, 60_000), write_mnist, "NumPy", numpy_mnist),
    "fashion_mnist": Case("fashion_mnist", (1200, 60_000), write_mnist, "NumPy", numpy_mnist),
    "cifar10": cifar_case("cifar10", label_bytes=1),
    "cifar100": cifar_case("cifar100", label_bytes=2),
    "csv_numbers": table_case(numbers=10, texts=0),
    "csv_mixed": table_case(numbers=6, texts=4),
    "csv_wide": table_case(numbers=40, texts=0),
    "arrays_npy": arrays_case(archive=False),
    "arrays_npz": arrays_case(archive=True),
    "text": Case("text", (1000, 300_000), write_text, "NumPy", numpy_text),
    "image_folder_jpeg": folder_case((128, 1024), "jpg", (500, 375), 224),
    "image_folder_crops": folder_case(
        (128, 1024), "jpg", (500, 375), 224, ("random_resized_crop", "flip")
    ),
    "image_folder_photos": folder_case((16, 128), "jpg", (2000, 1500), 128),
    "image_folder_png": folder_case((256, 4096), "png", (32, 32), 32),
    "augment_shift": augment_case("pad_crop", "flip"),
    "augment_mix": augment_case("random_resized_crop", "erasing", "mixup"),
}


def timed(side, name, folder, keys, setup):
    """Seconds to the first batch and to the first epoch's end, and those of the second epoch."""
    case, started = CASES[name], perf_counter()
    if side == "mstrain":
        batches_of = with_mstrain(
            case, keys | {"path": Path(keys["path"])} if "path" in keys else keys
        )
    else:
        batches_of = case.peer(Path(folder), keys, **setup)
    loaded = perf_counter()
    batches = iter(batches_of(1))
    next(batches)
    first = loaded if side == "peer" and case.peer_name == "pandas" else perf_counter()
    sum(1 for _ in batches)
    between = perf_counter()
    sum(1 for _ in batches_of(2))
    return [first - started, between - started, perf_counter() - between]


def serve(side):
    """Answer each line of arguments for `timed` from a fork of this process."""
    for module in "numpy.ma", "numpy.random", *IMPORTS[side]:
        import_module(module)
    for line in sys.stdin:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
            print(json.dumps(fork.submit(timed, side, *json.loads(line)).result()), flush=True)


def measured(server, options, *job):
    results = []
    for _ in range(options.repeats):
        print(json.dumps(job), file=server.stdin, flush=True)
        results.append(json.loads(server.stdout.readline() or sys.exit(f"{job[0]} failed")))
        if sum(sum(epochs) for _, *epochs in results) > options.seconds:
            break
    return [median(each) for each in zip(*results, strict=True)]


def show(names, peer, ours, options):
    from mstrain.data.prefetch import cores

    print(f"Milliseconds on {cores()} cores, as peer / mstrain (mstrain over peer). The first two")
    print("include loading, and pandas's first is `read_csv` alone. The DataLoader's are its best")
    print("with no workers or one a core.\n")
    print("| Case | Samples | Peer | To the first batch | First epoch | Second epoch |")
    print("|---" * 6 + "|")
    for name in names:
        case = CASES[name]
        setups = [{"workers": 0}, {"workers": cores()}] if case.peer_name == "DataLoader" else [{}]
        for count in case.sizes:
            with TemporaryDirectory() as folder:
                job = name, folder, case.write(Path(folder), count)
                tries = [measured(peer, options, *job, each) for each in setups]
                pairs = zip(np.min(tries, axis=0), measured(ours, options, *job, {}), strict=True)
            cells = (f"{a * 1e3:,.1f} / {b * 1e3:,.1f} ({b / a:.2f})" for a, b in pairs)
            print(f"| {name} | {count:,} | {case.peer_name} | {' | '.join(cells)} |", flush=True)


def main():
    # The peers' environment may lack click.
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", help=f"names, or their starts: {', '.join(CASES)}")
    parser.add_argument("--python", default=sys.executable, help="has pandas, PyTorch and Pillow")
    parser.add_argument("--repeats", type=int, default=3, help="at most; the median counts")
    parser.add_argument("--seconds", type=float, default=2, help="no repeats after so long")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(options.serve)
        return
    for start in options.cases:
        if not any(name.startswith(start) for name in CASES):
            parser.error(f"there is no case {start}; choose from {', '.join(CASES)}")
    names = [name for name in CASES if name.startswith(tuple(options.cases or [""]))]
    start = partial(subprocess.Popen, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with (
        start([options.python, __file__, "--serve", "peer"]) as peer,
        start([sys.executable, __file__, "--serve", "mstrain"]) as ours,
    ):
        show(names, peer, ours, options)


if __name__ == "__main__":
    main()
