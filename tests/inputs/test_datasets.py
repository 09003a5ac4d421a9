import functools
import gzip
import hashlib
import http.server
import shutil
import struct
import tarfile
import threading
import zipfile

import numpy as np
import pytest

from pocketfed.core.errors import PocketfedError
from pocketfed.inputs.datasets import cifar, downloads, mnist, shakespeare
from pocketfed.inputs.datasets.downloads import PublicFile, cached
from tests.support.brokers import free_port
from tests.support.data import load, spec_for

PLAYS = """\
THE SONNETS

by William Shakespeare

ACT I
  Poet. Not a play.
  Poet. Nor this.
THE END

A MADE-UP PLAY

by William Shakespeare

Dramatis Personae
  KING. of nowhere

ACT I. SCENE 1.
A hall. Enter the KING

  KING. One,
    and two.                       Exit PAGE
<<A NOTICE THAT
    RUNS ON>>
                 Enter FOOL
    And three.
  FIRST FOOL. Only once.
  KING. Four.
THE END

THE PLAY'S OTHER HALF

by William Shakespeare

ACT I. SCENE 1
KING. Five,
  six.
KING. Seven.
THE END
"""


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Publishes files on loopback, with an empty cache to download them into."""
    folder = tmp_path / "site"
    folder.mkdir()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()

        def publish(path):
            shutil.copy(path, folder)
            checksum = hashlib.md5(path.read_bytes()).hexdigest()
            return PublicFile(f"http://127.0.0.1:{server.server_port}/{path.name}", checksum)

        yield publish
        server.shutdown()


@pytest.fixture
def idx_files(tmp_path):
    for file in mnist.MNIST_FILES:
        array = np.arange(4 * 28 * 28).reshape(4, 28, 28) if "images" in file.name else np.array([9, 0, 3, 1])
        header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
        (tmp_path / file.name).write_bytes(gzip.compress(header + array.astype(np.uint8).tobytes()))
    return [tmp_path / file.name for file in mnist.MNIST_FILES]


@pytest.mark.parametrize(
    ("name", "files", "last"),
    [("mnist", "MNIST_FILES", "9"), ("fashion-mnist", "FASHION_FILES", "Ankle boot")],
)
def test_a_dataset_is_downloaded_once(tmp_path, site, idx_files, monkeypatch, name, files, last):
    monkeypatch.setattr(mnist, files, [site(path) for path in idx_files])
    first = load(name=name, clients=2)
    shutil.rmtree(tmp_path / "site")
    assert load(name=name, clients=2).fingerprint() == first.fingerprint()
    test = first.test(spec_for(first))
    assert first.schema.label_names[test.y[0]] == last
    assert test.x[0, 1, 2, 0] == np.float32(30 / 255)


def test_a_wrong_download_is_not_kept_and_a_damaged_copy_is_noticed(tmp_path, site, idx_files):
    file = site(idx_files[0])
    with pytest.raises(PocketfedError, match="does not match its checksum"):
        cached("set", [PublicFile(file.url, "0" * 32)])
    assert not list(tmp_path.glob("cache/**/*.gz"))
    (cached("set", [file]) / file.name).write_bytes(b"damaged")
    with pytest.raises(PocketfedError, match="delete it"):
        cached("set", [file])


def test_mirrors_are_tried_until_one_has_the_right_file(tmp_path, site, idx_files, monkeypatch):
    file, dead = site(idx_files[0]), f"http://127.0.0.1:{free_port()}"
    live = file.url.rpartition("/")[0]
    (tmp_path / "site/wrong").mkdir()
    (tmp_path / "site/wrong" / file.name).write_text("<html>This page has moved.")
    monkeypatch.setitem(downloads.MIRRORS, dead, [f"{live}/missing", f"{live}/wrong", live])
    folder = cached("set", [PublicFile(f"{dead}/{file.name}", file.md5)])
    assert (folder / file.name).read_bytes() == idx_files[0].read_bytes()


def test_every_public_file_has_a_mirror():
    files = *mnist.MNIST_FILES, *mnist.FASHION_FILES, cifar.ARCHIVE, shakespeare.ARCHIVE
    assert all(len(set(file.urls)) > 1 for file in files)


def test_shakespeare_falls_back_on_the_plain_text_and_keeps_to_it(tmp_path, site, monkeypatch):
    (tmp_path / shakespeare.TEXT.name).write_text(PLAYS)
    monkeypatch.setattr(shakespeare, "TEXT", site(tmp_path / shakespeare.TEXT.name))
    monkeypatch.setattr(shakespeare, "ARCHIVE", PublicFile(f"http://127.0.0.1:{free_port()}/plays.zip", ""))
    first = load(name="shakespeare")
    shutil.rmtree(tmp_path / "site")
    assert len(first.sizes) == 2
    assert load(name="shakespeare").fingerprint() == first.fingerprint()


def test_offline_the_error_says_which_files_to_put_where(site):
    files = [PublicFile(f"http://127.0.0.1:{free_port()}/{name}", "") for name in ("a.gz", "b.gz")]
    with pytest.raises(PocketfedError, match=r"put a\.gz, b\.gz in .*pocketfed/data/set, or .* data\.dir"):
        cached("set", files)


def test_unpacked_idx_files_are_read_and_broken_ones_named(tmp_path, idx_files):
    packed, content = load(name="mnist", dir=tmp_path, clients=1), gzip.decompress(idx_files[0].read_bytes())
    idx_files[0].unlink()
    with pytest.raises(PocketfedError, match=r"has no train-images-idx3-ubyte\.gz"):
        load(name="mnist", dir=tmp_path)
    (unpacked := tmp_path / "train-images.idx3-ubyte").write_bytes(content)
    assert load(name="mnist", dir=tmp_path, clients=1).fingerprint() == packed.fingerprint()
    for broken, message in (
        (content[:-1], "length"),
        (b"<html>" * 9, "not an IDX"),
        (content[:4] + b"\xff" * 12, "1 GB"),
    ):
        unpacked.write_bytes(broken)
        with pytest.raises(PocketfedError, match=message):
            load(name="mnist", dir=tmp_path)


def test_cifar_reads_alike_from_its_archive_and_its_files(tmp_path, site, monkeypatch):
    (folder := tmp_path / "cifar-10-batches-bin").mkdir()
    for label, name in enumerate([*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]):
        (folder / f"{name}.bin").write_bytes(
            bytes([label, *[10] * 1024, *[20] * 1024, *range(32)]) + bytes(992)
        )
    with tarfile.open(tmp_path / cifar.ARCHIVE.name, "w:gz") as archive:
        archive.add(folder, folder.name)
    monkeypatch.setattr(cifar, "ARCHIVE", site(tmp_path / cifar.ARCHIVE.name))
    downloaded = load(name="cifar10", clients=1)
    assert downloaded.fingerprint() == load(name="cifar10", dir=tmp_path, clients=1).fingerprint()
    assert downloaded.source.examples.y.tolist() == [0, 1, 2, 3, 4]
    assert downloaded.source.test.x[0, 0, 5].tolist() == [10, 20, 5]
    plain = load(name="cifar10", clients=1, augment=False)
    assert plain.client("0", spec_for(plain)).x.shape == (5, 24, 24, 3)
    (folder / "test_batch.bin").write_bytes(b"short")
    with pytest.raises(PocketfedError, match=r"test_batch\.bin: a batch must be"):
        load(name="cifar10", dir=folder)


def test_speeches_are_found_by_the_layout_of_each_play():
    assert shakespeare.speeches_by_role(PLAYS.replace("\n", "\r\n")) == {
        "a-made-up-play.king": ["One, and two. And three.\n", "Four.\n"],
        "a-made-up-play.first-fool": ["Only once.\n"],
        "the-plays-other-half.king": ["Five, six.\n", "Seven.\n"],
    }


def test_a_roles_last_speeches_are_its_test_data(tmp_path, site, monkeypatch):
    with zipfile.ZipFile(tmp_path / shakespeare.ARCHIVE.name, "w") as archive:
        archive.writestr("100.txt", PLAYS)
    monkeypatch.setattr(shakespeare, "ARCHIVE", site(tmp_path / shakespeare.ARCHIVE.name))
    federation = load(name="shakespeare")
    assert list(federation.sizes) == ["a-made-up-play.king", "the-plays-other-half.king"]
    tokens = federation.test(spec_for(federation)).y
    assert bytes((tokens[tokens > 0] - 1).tolist()) == b"Four.\nSeven.\n"


def test_real_mnist_matches_its_checksums_and_the_papers_shards(shared_data):
    assert all(file.matches((shared_data / "mnist" / file.name).read_bytes()) for file in mnist.MNIST_FILES)
    federation = load(name="mnist", dir=shared_data / "mnist", partition="shards")
    assert list(federation.sizes.values()) == [600] * 100
    assert np.median(np.count_nonzero(list(federation.label_mix().values()), axis=1)) == 2


def test_real_shakespeare_is_near_the_papers_size(shared_data):
    federation = load(name="shakespeare", dir=shared_data / "shakespeare")
    assert len({name.split(".")[0] for name in federation.sizes}) == 36
    assert len(federation.sizes) == pytest.approx(1146, rel=0.1)
    assert np.count_nonzero(federation.source.examples.y) == pytest.approx(3_564_579, rel=0.1)
    assert np.count_nonzero(federation.source.test.y) == pytest.approx(870_014, rel=0.1)
    dealt = load(name="shakespeare", dir=shared_data / "shakespeare", partition="iid").sizes
    assert len(dealt) == len(federation.sizes)
    assert np.ptp(list(dealt.values())) <= 1
