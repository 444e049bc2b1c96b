"""Stores on a web server and in a bucket, through a proxy that can delay or spoil requests."""

import json
import logging
import os
import re
import shutil
import subprocess
import threading
import time
import uuid
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tensorstore
import zarr

import poolcli
from poolcli.errors import InputError, OutputError, without_secrets
from poolcli.run import remote_journal
from poolcli.run.blocks import BlockMaker
from poolcli.storage import lease, server
from tests import servers, stores
from tests.command import EXECUTABLE, invoke, report, skip_if_tensorstore_cannot_raise, spawn
from tests.run.loopback import Loopback, wait_until

pytestmark = pytest.mark.slow

VALUES = np.random.default_rng(5).integers(1, 60000, (16, 32, 40)).astype("u2")
HALVED = VALUES.reshape(8, 2, 16, 2, 20, 2).max((1, 3, 5))
MAX = ["max", "--factor", 2]
COPY = ["convert", "--chunks", "8,16,20", "--threads", 1]
ONE_AT_A_TIME = ["convert", "--chunks", "2,32,40", "--threads", 1, "--memory", "20K"]
SIGNED = "X-Amz-Signature=TOPSECRET&e=1"


@pytest.fixture(scope="module")
def s3():
    with servers.S3() as started:
        yield started


@pytest.fixture
def proxy(s3):
    with servers.Proxy(s3.port) as started:
        yield started


@pytest.fixture(autouse=True)
def _surroundings(proxy, tmp_path, monkeypatch):
    skip_if_tensorstore_cannot_raise()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in servers.environment(proxy.url).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(server, "_RETRIES", {"max_retries": 3, "initial_delay": "0.005s"})
    monkeypatch.setattr(lease, "_BEAT_SECONDS", 0.1)
    monkeypatch.setattr(lease, "_PATIENCE_SECONDS", 0.3)
    monkeypatch.chdir(tmp_path)
    np.save("in.npy", VALUES)
    invoke(*COPY, "in.npy", "in.zarr")
    yield
    assert not list(tmp_path.glob("*:"))


@pytest.fixture
def bucket(s3):
    s3.client.create_bucket(Bucket=(name := f"b{uuid.uuid4().hex}"))
    s3.upload("in.zarr", f"s3://{name}/in.zarr")
    return f"s3://{name}"


@pytest.fixture
def web(tmp_path):
    with servers.Web(tmp_path) as started:
        yield started


@pytest.fixture(params=["s3", "http"])
def place(request, s3):
    """The server, and a function that puts a local store there and gives its address."""
    if request.param == "http":
        web = request.getfixturevalue("web")
        return web, lambda name: f"{web.url}/{name}"
    bucket = request.getfixturevalue("bucket")
    return request.getfixturevalue("proxy"), lambda name: s3.upload(name, url := f"{bucket}/{name}") or url


def contents(folder):
    files = filter(Path.is_file, Path(folder).rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def as_local(*arguments, name="out.zarr"):
    """The files that the command writes on a disk."""
    (folder := Path(uuid.uuid4().hex)).mkdir()
    invoke(*arguments, folder / name)
    return contents(folder / name)


def failure(*arguments):
    return report(*arguments, status=1)["error"]


def group(path, zarr_format, **attributes):
    nested = {"ome": {"version": "0.5", **attributes}} if zarr_format == 3 and attributes else attributes
    zarr.open_group(path, mode="a", zarr_format=zarr_format).attrs.update(nested)


@pytest.mark.filterwarnings("ignore:The output lacks")
@pytest.mark.parametrize("options", [[], ["--ngff", "0.4"], ["--chunks", 4, "--shards", 8]], ids=str)
def test_reads_what_a_disk_would_give(place, options):
    invoke("pyramid", "--method", "max", "--levels", 2, "--spacing", 2, *options, "in.npy", "my é+.zarr")
    url = place[1]("my é+.zarr")
    assert report("info", url) == report("info", "my é+.zarr") | {"path": url}
    assert as_local(*MAX, url) == as_local(*MAX, "my é+.zarr")
    for number, level in enumerate((f"{url}:1", f"{url}/1")):
        assert poolcli.convert(level, f"{number}.npy")["input"]["voxel_size"] == [4, 4, 4]
        assert np.array_equal(np.load(f"{number}.npy"), HALVED)


def test_like_and_preview_and_sampling(place):
    url = place[1]("in.zarr")
    invoke(*MAX, "in.zarr", "half.zarr")
    invoke("max", "--like", place[1]("half.zarr"), "--preview", "remote.png", url, "out.npy")
    assert np.array_equal(np.load("out.npy"), HALVED)
    invoke("max", "--like", "half.zarr", "--preview", "local.png", "--force", "in.zarr", "out.npy")
    assert Path("remote.png").read_bytes() == Path("local.png").read_bytes()
    assert as_local("pyramid", "--levels", 2, url) == as_local("pyramid", "--levels", 2, "in.zarr")


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("kind", ["plate", "series", "numbered", "labels"])
def test_members_come_from_metadata(place, kind, zarr_format):
    invoke(*COPY, "--ngff", {2: "0.4", 3: "0.5"}[zarr_format], "in.npy", "image.zarr")
    if kind == "plate":
        images = ["A/1/0", "A/1/1", "B/2/0"]
        group("set.zarr", zarr_format, plate={"wells": [{"path": "A/1"}, {"path": "B/2"}]})
        group("set.zarr/A", zarr_format)
        group("set.zarr/A/1", zarr_format, well={"images": [{"path": "0"}, {"path": "1"}]})
        group("set.zarr/B/2", zarr_format, well={"images": [{"path": "0"}]})
    elif kind == "labels":
        images = ["labels/cells"]
        shutil.copytree("image.zarr", "set.zarr")
        group("set.zarr/labels", zarr_format, labels=["cells"])
    else:
        images = ["0", "1"] if kind == "numbered" else ["first", "second"]
        group("set.zarr", zarr_format, **{"bioformats2raw.layout": 3})
        group("set.zarr/OME", zarr_format, **({"series": images} if kind == "series" else {}))
        Path("set.zarr/OME/METADATA.ome.xml").write_text("<OME/>")
    for image in images:
        shutil.copytree("image.zarr", f"set.zarr/{image}")
    url = place[1]("set.zarr")
    assert report("info", url)["arrays"] == report("info", "set.zarr")["arrays"]
    for pick in (f":{images[-1]}", ""):
        remote, local = (
            report(
                *MAX,
                "--force",
                "--dtype",
                "float32",
                name + pick,
                "out.npy",
                status=int(not pick and kind != "labels"),
            )
            for name in (url, "set.zarr")
        )
        assert (remote["metadata_dropped"], remote["output"]) == (local["metadata_dropped"], local["output"])
    assert not any("list-type" in line for line in place[0].requests)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_plain_group_needs_a_listing_or_consolidated_metadata(s3, bucket, web, zarr_format):
    zarr.open_group("plain.zarr", zarr_format=zarr_format).create_array("deep/raw", data=VALUES)
    s3.upload("plain.zarr", f"{bucket}/plain.zarr")
    assert "a web server lists none" in failure(*MAX, f"{web.url}/plain.zarr", "out.npy")
    with pytest.warns() if zarr_format == 3 else np.errstate():
        zarr.consolidate_metadata("plain.zarr")
    for url in (f"{bucket}/plain.zarr", f"{web.url}/plain.zarr"):
        invoke(*MAX, "--force", url, "out.npy")
        assert np.array_equal(np.load("out.npy"), HALVED)


@pytest.mark.parametrize("separator", "./")
def test_an_unstated_separator_is_found_from_one_chunk(place, separator):
    keys = {"name": "v2", "separator": separator}
    array = zarr.create_array(
        "old.zarr", shape=(8, 8, 12), chunks=(2, 4, 4), dtype="u2", zarr_format=2, chunk_key_encoding=keys
    )
    array[7, 1, 5] = 9
    metadata = json.loads(Path("old.zarr/.zarray").read_text())
    del metadata["dimension_separator"]
    Path("old.zarr/.zarray").write_text(json.dumps(metadata))
    invoke("convert", place[1]("old.zarr"), "out.npy")
    assert np.array_equal(np.load("out.npy"), array[:])


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (500, "keeps answering 500"),
        (503, "keeps answering 503"),
        ("drop", "connection"),
        ("cut", "connection"),
    ],
)
def test_a_failing_chunk_is_retried_and_then_an_error(place, fault, words):
    url = place[1]("in.zarr")
    place[0].spoil("GET .*/c/1/0/1", fault, times=2)
    invoke(*MAX, url, "out.npy")
    assert np.array_equal(np.load("out.npy"), HALVED)
    place[0].spoil("GET .*/c/1/0/1", fault)
    assert words in failure(*MAX, url, "never.npy")
    assert not Path("never.npy").exists()


@pytest.mark.parametrize("pattern", ["GET .*/c/1/0/1", "/c/1/0/1", "/0/zarr.json", "/labels/", ""])
def test_a_refusal_is_never_absence(place, pattern):
    url = place[1]("in.zarr")
    place[0].spoil(pattern, 403)
    with pytest.raises(InputError, match=r"in\.zarr.*refuses access \(403"):
        poolcli.pool_file(url, "out.npy", factor=2)


def test_a_server_that_refuses_the_names_it_lacks(web):
    web.absent = 403
    invoke(*COPY, "--ngff", "0.4", "in.npy", "old.zarr")
    invoke(*MAX, f"{web.url}/old.zarr", "out.npy")
    assert np.array_equal(np.load("out.npy"), HALVED)
    os.remove("old.zarr/0/1/1/1")
    assert "refuses access" in failure(*MAX, f"{web.url}/old.zarr", "never.npy")


def test_what_is_missing_is_named(bucket, web):
    assert "no bucket no-such-bucket" in failure(*MAX, "s3://no-such-bucket/in.zarr", "out.npy")
    assert "no bucket no-such-bucket" in failure(*MAX, "in.npy", "s3://no-such-bucket/out.zarr")
    assert "no valid name" in failure(*MAX, "s3://_/in.zarr", "out.npy")
    for url in (f"{bucket}/other.zarr", f"{web.url}/other.zarr", f"{web.url}/in.npy"):
        assert "no Zarr store is there" in failure(*MAX, url, "out.npy")
    invoke("convert", "--chunks", 4, "--shards", 8, "in.npy", "shards.zarr")
    web.has_ranges = False
    assert "byte ranges" in failure(*MAX, "--region", "z=0:2", f"{web.url}/shards.zarr", "out.npy")
    for output in (f"{web.url}/out.zarr", f"{bucket}/out.nii", bucket):
        assert "s3://BUCKET/NAME" in invoke(*MAX, "in.npy", output, status=2).stderr
    assert "must begin with" in invoke(*MAX, "ftp://127.0.0.1/in.zarr", "out.npy", status=2).stderr


def test_a_public_bucket_is_read_without_signing(s3, bucket, monkeypatch):
    s3.upload("in.zarr", f"{bucket}/public.zarr", ACL="public-read")
    monkeypatch.setenv("AWS_NO_SIGN_REQUEST", "YES")
    invoke(*MAX, f"{bucket}/public.zarr", "out.npy")
    assert np.array_equal(np.load("out.npy"), HALVED)
    assert "refuses access" in failure(*MAX, f"{bucket}/in.zarr", "never.npy")


def test_credentials_from_a_file(bucket, monkeypatch):
    Path("credentials").write_text(
        f"[default]\naws_access_key_id={servers.KEY_ID}\naws_secret_access_key={servers.SECRET}\n"
    )
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.path.abspath("credentials"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert spawn(*MAX, f"{bucket}/in.zarr", "out.zarr").stderr == ""
    assert np.array_equal(zarr.open_array("out.zarr/0")[:], HALVED)


def test_an_input_that_is_rewritten_meanwhile_is_an_error(s3, bucket, proxy):
    other = Path("in.zarr/0/c/0/0/0").read_bytes()
    proxy.spoil("GET .*/c/1/0/1", lambda: s3.put(f"{bucket}/in.zarr/0/c/1/1/1", other), times=1)
    assert "changed while" in failure(*MAX, f"{bucket}/in.zarr", f"{bucket}/out.zarr")
    assert s3.keys(f"{bucket}/out.zarr") == []


def test_no_secret_is_shown_or_saved(s3, bucket, web, proxy, caplog):
    web.query = SIGNED
    url = f"{web.url.replace('//', '//me:TOPSECRET@')}/in.zarr?{SIGNED}"
    caplog.set_level(logging.INFO, "poolcli")
    shown = []

    def run(*arguments, status=0):
        for flags in ([], ["--json"]):
            shown.append(invoke(*arguments, *flags, status=status).output)

    run("info", url)
    run("info", url.replace("in.zarr", "my none.zarr"), status=1)
    run(*MAX, "--force", url, "out.npy")
    run(*MAX, "--skip-existing", url, "out.npy")
    run(*MAX, "--force", url, "--out-dir", "batch")
    run(*MAX, url, url, "--out-dir", "batch", status=2)
    run(*MAX, "in.npy", url, status=2)
    run(*MAX, "s3://KEY:TOP/SECRET@bucket/in.zarr", "never.npy", status=2)
    run("max", "--kernel", 99, url, "never.npy", status=1)
    proxy.spoil("PUT .*/c/6/", 500)
    run(
        "max",
        "--like",
        url,
        *ONE_AT_A_TIME[1:3],
        "--memory",
        "60K",
        "--resume",
        url,
        f"{bucket}/out.zarr",
        status=1,
    )
    saved = s3.contents(f"{bucket}/out.zarr")
    assert b"in.zarr" in saved[".poolcli/resume/journal.json"]
    Path("in.zarr/0/c/1/0/0").write_bytes(b"damaged")
    run(*MAX, url, "never.npy", status=1)
    web.spoil("/c/1/0/1", 500)
    run(*MAX, url, "never.npy", status=1)
    text = f"{shown} {saved} {caplog.text}"
    assert not re.search(f"SECRET|Signature|{servers.SECRET}|{servers.KEY_ID}", text)
    assert f"{web.url}/in.zarr" in text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://h/a b.zarr?sig=x.y:z&e=1: it fails.", "https://h/a b.zarr: it fails."),
        ("('http://u:p@h:80/a?s=1', 'http://h/b?s=2').", "('http://h:80/a', 'http://h/b')."),
        ("http://h:80/me@home.zarr", "http://h:80/me@home.zarr"),
        ("what?.nii", "what?.nii"),
    ],
)
def test_without_secrets(text, expected):
    assert without_secrets(text) == expected


def test_requests_overlap_on_one_thread(s3, bucket, proxy):
    invoke("convert", "--chunks", 8, "in.npy", "many.zarr")
    s3.upload("many.zarr", f"{bucket}/many.zarr")
    proxy.delay = 0.05
    invoke(*MAX, "--threads", 1, f"{bucket}/many.zarr", "out.npy")
    assert proxy.most_at_once >= 8
    assert sum(bool(re.match("GET .*/c/", line)) for line in proxy.requests) == 2 * 4 * 5


def test_threads_bound_the_work_and_the_codecs(bucket, monkeypatch):
    working, limits = threading.Lock(), set()
    computed, open_array = BlockMaker._computed, tensorstore.open

    def alone(*arguments):
        assert working.acquire(blocking=False)
        time.sleep(0.02)
        working.release()
        return computed(*arguments)

    def noting(*arguments, context, **options):
        limits.add(context["data_copy_concurrency"].to_json()["limit"])
        return open_array(*arguments, context=context, **options)

    monkeypatch.setattr(BlockMaker, "_computed", alone)
    monkeypatch.setattr(tensorstore, "open", noting)
    monkeypatch.setattr("poolcli.plan.blocks.BlockPlanner.best", lambda self: self.schedule(self._unit))
    invoke("convert", "--chunks", "8,16,10", "--threads", 1, f"{bucket}/in.zarr", f"{bucket}/out.zarr")
    assert limits == {1}


@pytest.mark.parametrize("options", [[], ["--ngff", "0.4"], ["--chunks", 4, "--shards", 8]], ids=str)
def test_writes_what_a_disk_would_get_and_the_root_last(s3, bucket, proxy, options):
    arguments = ["pyramid", "--method", "avg", "--levels", 3, *options]
    invoke(*arguments, "--preview", "out.png", f"{bucket}/in.zarr", f"{bucket}/out.zarr/")
    assert s3.contents(f"{bucket}/out.zarr") == as_local(*arguments, "in.zarr")
    written = [line for line in proxy.requests if line.startswith("PUT") and ".poolcli" not in line]
    assert re.search(r"out\.zarr/(zarr\.json|\.zgroup)$", written[-1])


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_a_plate_and_its_labels_go_along(s3, bucket, place, proxy, version):
    stores.write_plate(Path("plate.zarr"), version)
    arguments = ["pyramid", "--method", "avg", "--levels", 2]
    invoke(*arguments, place[1]("plate.zarr"), f"{bucket}/out.zarr")
    written = [line for line in proxy.requests if line.startswith("PUT") and ".poolcli" not in line]
    assert re.search(r"out\.zarr/(zarr\.json|\.zgroup)$", written[-1])
    assert s3.contents(f"{bucket}/out.zarr") == (expected := as_local(*arguments, "plate.zarr"))
    assert any(key.startswith("B/2/0/labels/cells/1/") for key in expected)


def test_labels_are_added_from_a_server_and_resumed(s3, bucket, proxy, web):
    image = stores.write_image(Path("image.zarr"), stores.noise((2, 20, 24)), "zyx")
    stores.write_label(image, "cells", stores.segments((2, 20, 24)), "zyx")
    stores.write_image(Path("mask.zarr"), stores.segments((2, 20, 24), seed=2), "zyx")
    web.query, url = SIGNED, f"{bucket}/out.zarr"
    command = ["pyramid", "--method", "avg", "--levels", 2, "--labels"]
    remote = [
        *command,
        f"mask={web.url}/mask.zarr?{SIGNED}",
        f"{web.url}/image.zarr?{SIGNED}",
        "--resume",
        url,
    ]
    proxy.spoil("PUT .*labels/mask/1/c", 403)
    assert "SECRET" not in failure(*remote) + str(s3.contents(url))
    assert "no Zarr store" in failure("info", url)
    proxy.faults.clear()
    assert report(*remote)["blocks_reused"] > 0
    assert s3.contents(url) == (expected := as_local(*command, "mask=mask.zarr", "image.zarr"))
    assert "--force never removes it" in failure(*MAX, "--force", "in.npy", url)
    assert "--in-place" in invoke("pyramid", "--in-place", "--force", url, status=2).stderr
    assert s3.contents(url) == expected


def test_a_batch_with_sidecars(s3, bucket):
    nibabel.save(nibabel.Nifti1Image(VALUES, np.eye(4)), "scan.nii.gz")
    Path("scan.json").write_text('{"EchoTime": 1}')
    batch = [*MAX, "scan.nii.gz", f"{bucket}/in.zarr", "--out-name", "{stem}.zarr", "--out-dir"]
    invoke(*batch, f"{bucket}/all")
    invoke(*batch, "all")
    assert s3.contents(f"{bucket}/all") == contents("all")
    assert "scan.json" in contents("all")
    assert "never overwritten" in invoke(*batch, bucket, "--force", status=1).stderr
    s3.put(f"{bucket}/other/scan.json", b"mine")
    assert "scan.json: it exists" in invoke(*batch, f"{bucket}/other", status=1).stderr
    assert s3.contents(f"{bucket}/other")["scan.json"] == b"mine"
    invoke(*batch, f"{bucket}/other", "--force")
    assert s3.contents(f"{bucket}/other") == contents("all")
    Path("scan.json").write_text("no JSON")
    assert "would not suit" in invoke(*batch, f"{bucket}/other", "--force", status=1).stderr


def test_a_batch_spares_the_inputs_of_its_other_runs(s3, bucket):
    s3.upload("in.zarr", f"{bucket}/small_in.zarr")
    before = s3.contents(bucket)
    inputs = [f"{bucket}/in.zarr", f"{bucket}/small_in.zarr"]
    arguments = [*MAX, *inputs, "--force", "--out-dir", bucket, "--out-name", "small_{stem}.zarr"]
    assert "never overwritten" in invoke(*arguments, status=1).stderr
    assert s3.contents(bucket) == before


def test_a_batch_takes_a_remote_name_for_zarr(s3, bucket):
    s3.upload("in.zarr", f"{bucket}/bare")
    invoke(*MAX, f"{bucket}/bare", "--out-dir", "all")
    assert np.array_equal(zarr.open_array("all/bare.zarr/0")[:], HALVED)
    invoke(*MAX, "in.npy", "--out-dir", f"{bucket}/all")
    assert s3.contents(f"{bucket}/all/in.ome.zarr") == as_local(*MAX, "in.npy", name="in.ome.zarr")
    assert (
        "this machine" in invoke(*MAX, "in.npy", "out.npy", "--preview", f"{bucket}/a.png", status=2).stderr
    )


def test_an_existing_output_is_refused_skipped_or_replaced(s3, bucket):
    old, url = s3.contents(f"{bucket}/in.zarr"), f"{bucket}/in.zarr"
    assert "Give --force" in failure(*MAX, "in.npy", url)
    assert "would be refused" in str(report(*MAX, "--explain", "in.npy", url)["warnings"])
    assert report(*MAX, "--skip-existing", "in.npy", url)["status"] == "skipped"
    assert s3.contents(url) == old
    np.save("sparse.npy", VALUES * (np.arange(40) < 20))
    invoke(*COPY, "--ngff", "0.4", "--force", "sparse.npy", url)
    assert s3.contents(url) == as_local(*COPY, "--ngff", "0.4", "sparse.npy", name="in.zarr")


@pytest.mark.parametrize("key", ["in.zarr/notes.txt", "in.zarr/0/notes.txt", "in.zarr/more/a", "out.zarr/a"])
def test_force_spares_what_is_more_than_one_image(s3, bucket, key):
    s3.put(f"{bucket}/{key}", b"mine")
    before = s3.contents(bucket)
    assert "--force never removes it" in failure(*MAX, "--force", "in.npy", f"{bucket}/{key.split('/')[0]}")
    assert s3.contents(bucket) == before


def test_an_input_is_never_overwritten(s3, bucket, proxy):
    s3.upload("in.zarr", url := f"{bucket}/in.zarr", ACL="public-read")
    before = s3.contents(bucket)
    alias = url.replace("s3:/", proxy.url)
    for source, output in [(url, f"{url}/"), (f"{url}/0", url), (url, f"{url}/a.zarr"), (alias, url)]:
        assert "never overwritten" in failure(*MAX, "--force", source, output)
    assert "never overwritten" in failure("max", "--like", url, "--force", "in.zarr", url)
    assert s3.contents(bucket) == before


@pytest.mark.parametrize("fault", [500, "drop"])
def test_a_failing_write_is_retried_and_then_leaves_all_as_it_was(s3, bucket, proxy, fault):
    for pattern in ("PUT .*/c/1/0/1", "PUT .*/lock", "PUT .*out.zarr/zarr.json"):
        proxy.spoil(pattern, fault, times=2)
    invoke(*COPY, "in.npy", f"{bucket}/out.zarr")
    assert s3.contents(f"{bucket}/out.zarr") == as_local(*COPY, "in.npy")
    before = s3.contents(bucket)
    proxy.spoil("PUT .*/c/1/0/1", fault)
    for name in ("new.zarr", "out.zarr"):
        with pytest.raises(OutputError, match=f"{name}: the"):
            poolcli.convert("in.npy", f"{bucket}/{name}", chunks="8,16,20", compress="gzip", force=True)
    assert s3.contents(bucket) == before


@pytest.mark.parametrize(
    "step",
    [
        "DELETE .*in.zarr/0/c/1/0/1",
        "PUT .*in.zarr/0/c/",
        "PUT .*in.zarr/zarr.json",
    ],
)
def test_the_next_run_completes_a_replacement(s3, bucket, proxy, step):
    proxy.spoil(step, 500)
    url = f"{bucket}/in.zarr"
    assert "next run" in failure(*MAX, "--force", "in.npy", url)
    if "zarr.json" in s3.keys(url):
        assert contents("in.zarr").items() <= s3.contents(url).items()
    proxy.faults.clear()
    assert report(*MAX, "--skip-existing", "in.npy", url)["status"] == "skipped"
    assert s3.contents(url) == as_local(*MAX, "in.npy", name="in.zarr")


@pytest.mark.parametrize("flags", [[], ["--skip-existing"], ["--force"]], ids=str)
def test_a_store_that_was_put_back_is_not_replaced_by_a_stopped_run(s3, bucket, proxy, flags):
    proxy.spoil("PUT .*in.zarr/0/c/", 500)
    url = f"{bucket}/in.zarr"
    assert "next run" in failure(*MAX, "--force", "in.npy", url)
    proxy.faults.clear()
    s3.upload("in.zarr", url)
    assert f"remove {url}/.poolcli/" in failure(*MAX, *flags, "in.npy", url)
    assert contents("in.zarr").items() <= s3.contents(url).items()
    for key in s3.keys(f"{url}/.poolcli"):
        s3.delete(f"{url}/.poolcli/{key}")
    assert report(*MAX, "--skip-existing", "in.npy", url)["status"] == "skipped"


@pytest.mark.parametrize("step", ["DELETE .*in.zarr/zarr.json", "PUT .*in.zarr/0/c/"])
def test_a_store_with_the_new_ones_metadata_is_kept_too(s3, bucket, proxy, step):
    np.save("flipped.npy", VALUES[::-1])
    assert as_local(*COPY, "flipped.npy", name="in.zarr")["zarr.json"] == contents("in.zarr")["zarr.json"]
    proxy.spoil(step, 500)
    failure(*COPY, "--force", "flipped.npy", url := f"{bucket}/in.zarr")
    proxy.faults.clear()
    s3.upload("in.zarr", url)
    assert report(*COPY, "--skip-existing", "flipped.npy", url)["status"] == "skipped"
    assert contents("in.zarr").items() <= s3.contents(url).items()
    invoke(*MAX, "--force", "in.npy", url)
    assert s3.contents(url) == as_local(*MAX, "in.npy", name="in.zarr")


@pytest.mark.parametrize("last", ["DELETE .*in.zarr/zarr.json", "PUT .*in.zarr/zarr.json"])
def test_a_replacement_that_stops_as_a_marker_changes_is_completed(s3, bucket, proxy, last):
    proxy.spoil(last, lambda: proxy.spoil("PUT .*/lock", 500), times=1)
    failure(*MAX, "--force", "in.npy", url := f"{bucket}/in.zarr")
    proxy.faults.clear()
    assert report(*MAX, "--skip-existing", "in.npy", url)["status"] == "skipped"
    assert s3.contents(url) == as_local(*MAX, "in.npy", name="in.zarr")


def test_a_refusal_lists_nothing(bucket, proxy):
    assert "Give --force" in failure(*MAX, "in.npy", f"{bucket}/in.zarr")
    assert not any("list-type" in line for line in proxy.requests)


def test_removing_by_range_spares_the_neighbours(s3, bucket, proxy):
    others = ["in.zarr", "in.zarr.bak/a", "in.zarr0", "in.zarr0/a", "out.zarr-1/a", "out.zarr0", "z"]
    for key in others:
        s3.put(f"{bucket}/{key}", b"mine")
    for folder in ("in.zarr/", "in.zarr/0/"):
        s3.put(f"{bucket}/{folder}", b"")
    invoke(*COPY, "--ngff", "0.4", "in.npy", f"{bucket}/old.zarr")
    for name in ("in.zarr", "old.zarr"):
        invoke(*MAX, "--force", "in.npy", f"{bucket}/{name}")
        assert s3.contents(f"{bucket}/{name}") == as_local(*MAX, "in.npy", name=name)
    proxy.spoil("PUT .*/c/1/0/1", 500)
    failure(*COPY, "in.npy", f"{bucket}/out.zarr")
    assert [key for key in s3.keys(bucket) if not key.startswith(("in.zarr/", "old.zarr/"))] == others


def test_a_second_run_is_refused_while_the_first_lives(s3, bucket, proxy, monkeypatch):
    monkeypatch.setattr(lease, "_PATIENCE_SECONDS", 30)
    errors, url = [], f"{bucket}/out.zarr"

    def second():
        try:
            poolcli.pool_file("in.npy", url, factor=2, force=True)
        except OutputError as error:
            errors.append(error.problem)

    proxy.spoil("PUT .*/c/1/0/1", second, times=1)
    invoke(*COPY, "in.npy", url)
    assert "another run is writing" in errors[0]
    assert s3.contents(url) == as_local(*COPY, "in.npy")


def test_a_run_that_lost_its_lock_neither_commits_nor_removes(s3, bucket, proxy):
    url, theirs = f"{bucket}/out.zarr", b'{"holder": "another", "note": "direct"}'
    proxy.spoil("PUT .*/c/1/0/1", lambda: s3.put(f"{url}/.poolcli/lock", theirs), times=1)
    assert "took it over" in failure(*COPY, "in.npy", url)
    assert "0/c/1/0/1" in s3.keys(url)
    assert "zarr.json" not in s3.keys(url)


def kill_at(proxy, pattern, *arguments):
    """As a process that flushes its journal after each block."""
    script = (
        "from poolcli.run import remote_journal as journal; from poolcli.__main__ import main;"
        "journal._LEAST_FLUSH_SECONDS, journal._FLUSH_SHARE = 0, 1e9; main()"
    )
    command = [EXECUTABLE[0], "-c", script, *map(str, arguments)]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": os.getcwd()}) as process:
        proxy.spoil(pattern, lambda: process.kill() or 500, times=1)
    assert process.returncode != 0
    proxy.delay = 0


def test_a_killed_run_leaves_no_store_and_no_stale_chunk(s3, bucket, proxy):
    kill_at(proxy, "PUT .*/c/6/", *ONE_AT_A_TIME, "in.npy", url := f"{bucket}/out.zarr")
    assert "0/c/3/0/0" in s3.keys(url)
    assert "no Zarr store" in failure("info", url)
    assert report(*MAX, "--skip-existing", "in.npy", url)["status"] == "written"
    assert s3.contents(url) == as_local(*MAX, "in.npy")


@pytest.mark.parametrize("name", ["out.zarr", "in.zarr"])
def test_a_killed_run_is_resumed_from_the_bucket_alone(s3, bucket, proxy, monkeypatch, name):
    arguments, url = [*ONE_AT_A_TIME, "--force", "in.npy"], f"{bucket}/{name}"
    proxy.delay = 0.01
    kill_at(proxy, "PUT .*/c/7/", *arguments, "--resume", url)
    assert contents("in.zarr").items() <= s3.contents(f"{bucket}/in.zarr").items()
    assert "Give --resume" in failure(*arguments, url)
    assert "other options" in failure(*arguments, "--compress", "gzip", "--resume", url)
    s3.delete(f"{url}/{'.poolcli/new/' * (name == 'in.zarr')}0/c/0/0/0")
    monkeypatch.setattr("poolcli.storage.disk.boot_name", lambda: "another machine")
    assert 0 < report(*arguments, "--resume", url)["blocks_reused"] < 7
    assert s3.contents(url) == as_local(*arguments, name=name)


def test_a_failed_pyramid_is_resumed(s3, bucket, proxy, monkeypatch):
    monkeypatch.setattr(remote_journal, "_MOST_WAITING", 3)
    arguments = ["pyramid", "--method", "avg", "--levels", 4, "--chunks", 4, "--memory", "40K", "in.npy"]
    proxy.spoil("PUT .*out.zarr/0/c/3/7/9", 403)
    url = f"{bucket}/out.zarr"
    assert "refuses" in failure(*arguments, "--resume", url)
    proxy.faults.clear()
    assert report(*arguments, "--resume", url)["blocks_reused"] > 0
    assert s3.contents(url) == as_local(*arguments)


def test_a_cluster_needs_no_shared_disk_and_survives_a_worker(s3, bucket, proxy, tmp_path):
    arguments = ["pyramid", "--method", "avg", "--levels", 4, "--chunks", "4,8,8", "--memory", "120K"]
    (tmp_path / "dask").mkdir()
    with Loopback(tmp_path / "dask") as cluster:
        cluster.staff(2)
        on_cluster = [*arguments, "--scheduler", cluster.address, f"{bucket}/in.zarr"]
        proxy.spoil("PUT .*out.zarr/0/c/2/", cluster.processes[-1].kill, times=1)
        invoke(*on_cluster, "--resume", f"{bucket}/out.zarr")
        wait_until(lambda: len(cluster.client.nthreads()) == 1)
        assert s3.contents(f"{bucket}/out.zarr") == as_local(*arguments, "in.zarr")
        cluster.client.run(exec, "import os; os.environ['AWS_NO_SIGN_REQUEST'] = 'YES'", {})
        assert "Give every worker the credentials" in failure(*on_cluster, f"{bucket}/never.zarr")
    assert s3.keys(f"{bucket}/never.zarr") == []
