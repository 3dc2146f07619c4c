"""The public digit sets, fetched once into the cache and checked against their checksums."""

import os
import re
import tarfile
import tempfile
from pathlib import Path

from filelock import FileLock

from acclimate.support import progress
from acclimate.support.errors import InputError, brief, listing
from acclimate.support.files import cache_folder

# The addresses and checksums of the first three are those that torchvision publishes. MNIST-M is its authors'
# archive, which they offer on a file-sharing page only, at the address that pytorch-adapt publishes.
MNIST = "https://ossci-datasets.s3.amazonaws.com/mnist/"
USPS = "https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/multiclass/"
SVHN = "http://ufldl.stanford.edu/housenumbers/"
MNIST_M = "https://cornell.box.com/shared/static/jado7quprg6hzzdubvwzh9umr75damwi"
ARCHIVE = {"mnist_m.tar.gz": "859df31c91afe82e80e5012ba928f279"}
RETRIES, BUSY = 3, (429, 500, 502, 503, 504)
# An address, and each split's files with their MD5. The first file holds the images.
SETS: dict[str, tuple[str, dict[str, dict[str, str]]]] = {
    "mnist": (
        MNIST,
        {
            "train": {
                "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
                "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            },
            "test": {
                "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
                "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
            },
        },
    ),
    "usps": (
        USPS,
        {
            "train": {"usps.bz2": "ec16c51db3855ca6c91edd34d0e9b197"},
            "test": {"usps.t.bz2": "8ea070ee2aca1ac39742fdd1ef5ed118"},
        },
    ),
    "svhn": (
        SVHN,
        {
            "train": {"train_32x32.mat": "e26dedcc434d2e4c54c9b2d4a06d8373"},
            "test": {"test_32x32.mat": "eb5a983be6a315427106f1b164d9cef3"},
        },
    ),
    "mnist-m": (MNIST_M, {"train": ARCHIVE, "test": ARCHIVE}),
}
# The files of the two sets that do not label a digit by its value, as they are distributed or unpacked.
FILE_NAMES = {
    "svhn": re.compile(r"(svhn.*|train|test|extra)_32x32\.mat", re.IGNORECASE),
    "usps": re.compile(r"usps(\.t)?(\.bz2|\.gz)?", re.IGNORECASE),
}


def known_set(path: Path, named: str | None) -> str | None:
    """The set that a file belongs to: the NAME of NAME:SPLIT, or else by the file's own name."""
    if named:
        return named.lower()
    return next((name for name, pattern in FILE_NAMES.items() if pattern.fullmatch(path.name)), None)


def fetch(name: str, split: str) -> Path:
    """Download a split unless it is cached, and return the file or folder that holds it."""
    address, splits = SETS[name]
    if split not in splits:
        raise InputError(f"{name}:{split} not found. The splits that can be downloaded are {listing(splits)}.")
    folder = cache_folder() / "downloads" / name
    folder.mkdir(parents=True, exist_ok=True)
    mirror = os.environ.get("ACCLIMATE_MIRROR", "").rstrip("/")
    if mirror:
        address = f"{mirror}/{name}/"
    urls = {file: address + file if address.endswith("/") else address for file in splits[split]}
    with FileLock(folder / ".lock"):
        try:
            for file, md5 in splits[split].items():
                _retrieve(urls[file], md5, folder / file)
        except (OSError, ValueError) as error:
            wanted = " and ".join(f"{url} as {folder / file}" for file, url in urls.items())
            raise InputError(
                f"{name}:{split} not found, and it cannot be downloaded ({brief(error)[:120]}). Save {wanted}, or "
                f"set ACCLIMATE_DATA to a folder that holds {name}/{split}*."
            ) from error
        first = folder / next(iter(urls))
        return _unpacked(first) / f"mnist_m_{split}" if name == "mnist-m" else first


def _retrieve(url: str, md5: str, path: Path) -> None:
    import pooch
    import requests
    from requests.adapters import HTTPAdapter, Retry

    def download(url: str, output: str, _: object) -> None:
        if os.environ.get("ACCLIMATE_OFFLINE"):
            raise OSError("ACCLIMATE_OFFLINE is set")
        progress.note(f"Downloading {url}")
        session = requests.Session()
        session.mount(url, HTTPAdapter(max_retries=Retry(RETRIES, backoff_factor=0.2, status_forcelist=BUSY)))
        for attempt in range(RETRIES + 1):  # the session's own retries end once the body has begun
            try:
                with session.get(url, stream=True, timeout=30) as response, Path(output).open("wb") as file:
                    response.raise_for_status()
                    with progress.bar(
                        path.name, int(response.headers.get("content-length", 0)), counted=False
                    ) as advance:
                        for chunk in response.iter_content(2**16):
                            advance(file.write(chunk))
                return
            except requests.exceptions.ChunkedEncodingError:
                if attempt == RETRIES:
                    raise

    pooch.get_logger().setLevel("WARNING")
    pooch.retrieve(url, f"md5:{md5}", path.name, path.parent, downloader=download)


def _unpacked(archive: Path) -> Path:
    folder = archive.with_name("mnist_m")
    if not folder.is_dir():
        # Renamed only when whole, so that a kill cannot leave half of a data set.
        with tempfile.TemporaryDirectory(dir=archive.parent) as partial:
            _extract_files(archive, Path(partial).resolve())
            Path(partial, folder.name).rename(folder)
    return folder


def _extract_files(archive: Path, folder: Path) -> None:
    """Extract regular files only, and only into `folder`. tarfile's own filter for this needs Python 3.11.4."""
    with tarfile.open(archive) as tar:
        for member in tar:
            target = (folder / member.name).resolve()
            if not target.is_relative_to(folder):
                raise InputError(f"{archive} holds {member.name}, which lies outside its folder.")
            if member.isfile() and (contents := tar.extractfile(member)):
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(contents.read())
