"""How images get from rows to the engine, and which ones may."""

import base64
import errno
import io
import json
import os
import threading
from http.server import BaseHTTPRequestHandler

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fake_engine import Echo
from PIL import Image
from support import ECHO, NodeStoppedError, data_uri, picture, serving, texts

from hpcbatch.prompts.images import as_file, decode
from hpcbatch.prompts.media import MediaLoader
from hpcbatch.store import files
from hpcbatch.worker import preparer


def chat(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


def showing(url):
    return chat({"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": url}})


def results(project, rows, **settings):
    (project.path / "in").mkdir(exist_ok=True)
    (project.path / "in/red.png").write_bytes(picture("red"))
    content = "".join(json.dumps(row) + "\n" for row in rows)
    return project.results("in/rows.jsonl", content, **{"prompt": None, "engine": ECHO} | settings)


@pytest.mark.parametrize("bytes_ahead", [1 << 20, 1], ids=["in-the-cpu-stage", "past-its-budget"])
def test_the_ways_in_which_a_row_names_an_image(project, monkeypatch, bytes_ahead):
    monkeypatch.setattr(preparer, "_IMAGE_BYTES_AHEAD", bytes_ahead)
    rows = [
        showing("red.png"),
        showing(f"file://{project.path}/in/red.png"),
        showing(data_uri("blue")),
        chat({"type": "image", "image": "red.png"}, {"type": "image_url", "image_url": data_uri("green")}),
        chat({"type": "text", "text": "See"}, {"type": "image"}) | {"images": ["red.png"]},
        {"prompt": "a<image>\nb", "image": {"bytes": None, "path": "red.png"}},
        {"prompt": "See", "image": base64.b64encode(picture("blue")).decode()},
        {"messages": [{"role": "user", "content": "no picture"}]},
        showing("gone.png"),
        chat({"type": "image"}),
        chat({"type": "video"}),
    ]
    found = results(project, rows, shard_rows=20)
    assert texts(found) == [
        *[
            "See [red]",
            "See [red]",
            "See [blue]",
            "[red] [green]",
            "See [red]",
            "a [red] b",
            "[blue] See",
            "no picture",
        ],
        *["bad_image", "bad_image", "bad_prompt"],
    ]
    assert "line 9: the image gone.png cannot be read: No such file" in found[8]["error"]["message"]
    assert found[0]["messages"] == rows[0]["messages"] and found[6]["image"] == ""
    assert found[2]["messages"] == showing("data:image/png;base64,")["messages"]
    assert results(project, rows[2:3], keep_columns=["messages"])[0]["messages"] == rows[2]["messages"]


def test_a_failing_disk_stops_the_node_and_is_not_blamed_on_the_engine_or_a_row(project, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(preparer, "_IMAGE_BYTES_AHEAD", 0)
    monkeypatch.setattr(files, "_retry_seconds", 0)
    with monkeypatch.context() as patch, pytest.raises(NodeStoppedError, match="Input/output error"):
        patch.setattr(MediaLoader, "_allowed_file", fail)
        results(project, [showing("red.png")])
    project.run_without_ray()
    assert texts(project.exported()) == ["See [red]"]


def test_a_prepared_shard_holds_a_bounded_amount_of_images(project, monkeypatch):
    monkeypatch.setattr(preparer, "_IMAGE_BYTES_AHEAD", 10 * len(picture("red")))
    results(project, [showing("red.png")] * 100, shard_rows=100)
    prepared = preparer.Preparer(project.create_run()).prepare(0)
    assert 10 <= sum(bool(row.prompts[0].attachments[0].data) for row in prepared.rows) < 20


@pytest.mark.parametrize("kind", ["bytes", "struct", "uri"])
def test_image_bytes_in_parquet_are_left_out_unless_they_are_named(project, kind):
    shapes = {"bytes": picture, "struct": lambda c: {"bytes": picture(c), "path": "x.png"}, "uri": data_uri}
    values = [shapes[kind]("red"), shapes[kind]("blue"), None]
    pq.write_table(pa.table({"id": [1, 2, 3], "photo": values}), project.path / "rows.parquet")
    job = {"input": "rows.parquet", "prompt": "Say", "image_column": "Photo", "engine": ECHO}
    rows = project.results(**job)
    assert texts(rows) == ["[red] Say", "[blue] Say", "missing_column"]
    assert rows[0].get("photo") == ("data:image/png;base64," if kind == "uri" else None) and rows[0]["id"] == 1
    project.results(**job, keep_columns=["photo"])
    table = pq.read_table(project.out / "data")
    assert table["photo"].to_pylist() == values and "id" not in table.column_names


def test_rows_read_only_under_the_inputs_folder_and_the_media_roots(project):
    for folder in ("in", "in-secret"):
        (project.path / folder).mkdir()
    (outside := project.path / "in-secret/blue.png").write_bytes(picture("blue"))
    (project.path / "in/link.png").symlink_to(outside)
    os.mkfifo(project.path / "in/pipe.png")
    rows = [
        showing(url)
        for url in ("../in-secret/blue.png", str(outside), f"file://{outside}", "link.png", "pipe.png", "\0")
    ]
    found = results(project, rows)
    assert texts(found) == ["bad_image"] * 6 and not Echo.requests
    assert all("add its folder to media_roots" in row["error"]["message"] for row in found[:4])
    assert texts(results(project, rows, media_roots="in-secret")) == ["See [blue]"] * 4 + ["bad_image"] * 2


def test_urls_are_fetched_only_where_the_job_allows_it(project, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("hpcbatch.prompts.media._fetch.retry.sleep", lambda seconds: None)
    asked = []

    class Pictures(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response_only(404 if "gone" in self.path else 503 if asked.count(self.path) == 1 else 200)
            self.end_headers()
            self.wfile.write(picture("green"))

    with serving(Pictures) as url:
        rows = [showing(f"{url}/a é.png"), showing(f"{url}/gone.png")]
        assert "set allow_media_urls: true" in results(project, rows)[0]["error"]["message"] and not asked
        assert texts(results(project, rows, allow_media_urls=True)) == ["See [green]", "bad_image"]
    assert sorted(asked) == ["/a%20%C3%A9.png"] * 2 + ["/gone.png"]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_corrupt_and_enormous_images(project):
    (project.path / "in").mkdir()
    Image.new("1", (10_001, 10_000)).save(project.path / "in/bomb.png")
    Image.effect_noise((64, 64), 50).save(noise := io.BytesIO(), "JPEG")
    (project.path / "in/half.jpg").write_bytes(noise.getvalue()[:-500])
    with (project.path / "in/large.png").open("wb") as file:
        file.truncate(1 << 30)
    rows = [showing(name) for name in ("bomb.png", "large.png", "half.jpg", "rows.jsonl", "data:image/png;base64,A")]
    assert texts(results(project, rows)) == ["too_large"] * 2 + ["bad_image"] * 3


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def halves(mode, left, right):
    image = Image.new(mode, (32, 16), left)
    image.paste(Image.new(mode, (16, 16), right), (16, 0))
    return image


def odd_images():
    """Each file shows grey on its left and white on its right."""
    (exif := Image.Exif())[0x0112] = 6  # A viewer turns it a quarter.
    plain, grey = halves("RGB", (128,) * 3, "white"), (128, 128, 128, 255)
    palette = halves("P", 0, 1)
    palette.putpalette([128, 128, 128, 0, 0, 0])
    return {
        "turned.jpg": saved(plain.rotate(90, expand=True), "JPEG", exif=exif),
        "turned.tif": saved(plain.rotate(90, expand=True), "TIFF", exif=exif),
        "alpha.png": saved(halves("RGBA", grey, (0, 0, 0, 0))),
        "half alpha.webp": saved(halves("RGBA", (0, 0, 0, 127), (0, 0, 0, 0)), "WEBP", lossless=True),
        "grey alpha.png": saved(halves("LA", (128, 255), (0, 0))),
        "clear colour.png": saved(halves("RGB", (128,) * 3, "black"), transparency=(0, 0, 0)),
        "palette.gif": saved(palette, "GIF", transparency=1),
        "cmyk.jpg": saved(plain.convert("CMYK"), "JPEG"),
        "ycbcr.tif": saved(plain.convert("YCbCr"), "TIFF"),
        "lab.tif": saved(halves("LAB", (137, 128, 128), (255, 128, 128)), "TIFF"),
        "16 bits.png": saved(halves("I;16", 0x8000, 0xFFFF)),
        "12 of 16 bits.png": saved(halves("I;16", 0x800, 0xFFF)),
        "16 bits, big end first.tif": saved(Image.fromarray(np.array(halves("I", 0x8000, 0xFFFF), ">u2")), "TIFF"),
        "32 bits.tif": saved(halves("I", 2**23, 2**24), "TIFF"),
        "floats.tif": saved(halves("F", 0.5, 1.0), "TIFF"),
    }


def assert_as_a_viewer_shows_it(images, names):
    seen = {
        name: (each.mode, *each.size, *each.getpixel((2, 8)), *each.getpixel((29, 8)))
        for name, each in zip(names, images, strict=True)
    }
    assert seen == dict.fromkeys(names, pytest.approx(("RGB", 32, 16, *[128] * 3, *[255] * 3), abs=3))


def sent_images():
    """As a server would read them that knows nothing of orientation or transparency."""
    uris = (request.messages[0]["content"][0]["image_url"]["url"] for request in Echo.requests)
    return [Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))) for uri in uris]


def test_every_kind_of_image_reaches_an_engine_and_a_server_as_a_viewer_shows_it(project):
    files = odd_images()
    assert_as_a_viewer_shows_it(map(decode, files.values()), files)
    assert_as_a_viewer_shows_it([decode(as_file(Image.open(io.BytesIO(each)))) for each in files.values()], files)
    rows = [
        {"prompt": "See", "image": f"data:image/png;base64,{base64.b64encode(each).decode()}"}
        for each in files.values()
    ]
    results(project, rows, engine={"name": ECHO, "max_in_flight": 1})
    assert_as_a_viewer_shows_it(sent_images(), files)
    assert {each.format for each in sent_images()} == {"JPEG", "PNG"}


def test_further_pages_and_video_are_never_lost_in_silence(project):
    first, *more = (Image.new("RGB", (8, 8), colour) for colour in ("red", "green", "blue"))
    files = {
        f"a.{kind}": saved(first, kind, save_all=True, append_images=more) for kind in ("TIFF", "GIF", "PNG", "WEBP")
    }
    files |= {
        "memory.png": as_file(Image.open(io.BytesIO(files["a.TIFF"]))),
        "a.mp4": b"\0\0\0\x20ftypisom" + bytes(20),
    }
    files |= {"phone.jpg": saved(first, "MPO", save_all=True, append_images=more[:1])}
    (project.path / "in").mkdir()
    for name, content in files.items():
        (project.path / "in" / name).write_bytes(content)
    *bad, video, phone = results(project, list(map(showing, files)))
    assert all("several pages or frames" in row["error"]["message"] for row in bad)
    assert "is a video" in video["error"]["message"] and texts([phone]) == ["See [red]"]


def test_images_are_refused_where_the_engine_or_task_has_no_use_for_them(project):
    rows = [{"q": "a", "image": "a.png"}]
    assert "cannot do 'images'. Send the text alone with image_column: false" in project.refusal(rows=rows)
    assert "only the task chat takes" in project.refusal(engine=ECHO, task="embed")
    assert texts(project.results(image_column=False)) == texts(project.results(rows=[{"q": "a", "image": "word"}]))
    assert "cannot do 'images'" in project.refusal(rows=[showing("a.png")], prompt=None, engine="transformers")


def test_an_image_whose_reading_hangs_stops_the_node_and_blames_no_row(project, monkeypatch):
    (project.path / "red.png").write_bytes(picture("red"))
    project.write([{"q": "What?", "image": "red.png"}], engine=ECHO, timeouts={"storage": 0.2})
    release = threading.Event()
    monkeypatch.setattr("hpcbatch.worker.preparer._IMAGE_BYTES_AHEAD", 0)
    monkeypatch.setattr("hpcbatch.worker.model.media.MediaFeed.load_one", lambda self, image: release.wait(60))
    monkeypatch.setattr("hpcbatch.worker.replica.input_failure", lambda error: release.set() or error)
    with pytest.raises(NodeStoppedError, match=r"timeouts\.storage"):
        project.run_without_ray()
    assert project.rows_done() == 0
