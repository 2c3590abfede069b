"""`blockscale quantize` loses no file, of the source or in OUT."""

import json
import os
import signal
import stat
from pathlib import Path

import pytest
import transformers

import blockscale as bs
from blockscale.checkpoint._writer import ShardWriter
from support.models import quantize, small_model


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_the_tokenizer_comes_along(source, tmp_path):
    path = source / "tokenizer_config.json"
    path.write_text(path.read_text(), "utf-8-sig")
    (source / "pytorch_model.bin").write_text("stale")
    quantize(source, tmp_path / "new" / "out")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "new" / "out")("w5").input_ids == [
        5
    ]
    assert not (tmp_path / "new" / "out" / "pytorch_model.bin").exists()


def test_nothing_is_overwritten_unless_asked(source, tmp_path):
    (tmp_path / "out").mkdir()
    assert quantize(source, tmp_path / "out").exit_code == 0
    (tmp_path / "papers").mkdir()
    (tmp_path / "papers" / "thesis").write_text("mine")
    before = contents(tmp_path)
    for out, options, message in [
        ("out", [], "pass --overwrite"),
        ("papers", ["--overwrite"], "is no checkpoint"),
        ("papers/thesis", ["--overwrite"], "is a file"),
        ("source", ["--overwrite"], "the model that is being read"),
        (".", ["--overwrite"], "the model that is being read"),
    ]:
        result = quantize(source, tmp_path / out, *options, format="fp8")
        assert (result.exit_code, message in result.stderr) == (1, True)
    assert contents(tmp_path) == before
    assert quantize(source, tmp_path / "out", "--overwrite", format="fp8").exit_code == 0
    assert bs.Checkpoint(tmp_path / "out").weight("model.layers.0.mlp.up_proj").format == "fp8"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "papers", "source"]


def fill_the_disk():
    raise OSError("No space left on device")


@pytest.mark.parametrize("out", ["old", "new"])
@pytest.mark.parametrize(
    "mishap",
    [
        fill_the_disk,
        lambda: os.kill(os.getpid(), signal.SIGTERM),
        lambda: signal.default_int_handler(signal.SIGINT, None),
    ],
)
def test_an_interrupted_run_leaves_no_trace(source, tmp_path, monkeypatch, out, mishap):
    quantize(source, tmp_path / "old")
    before = contents(tmp_path)
    monkeypatch.setattr(ShardWriter, "finish", lambda _: mishap())
    assert quantize(source, tmp_path / out, "--overwrite", format="fp8").exit_code != 0
    assert contents(tmp_path) == before


def write(folder, *names, text="mine"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_overwrite_replaces_only_a_checkpoints_own_files(source, tmp_path):
    out = tmp_path / "out"
    small_model("mixtral").save_pretrained(out, max_shard_size="300KB")
    stale = ["chat_template.jinja", "tokenizer.model", "additional_chat_templates/old.jinja"]
    mine = [".git/HEAD", "README.md", "checkpoint-500/model.safetensors", "notes.txt", "my.model"]
    mine += ["adapter_model.safetensors", "results.json", "additional_chat_templates/notes.md"]
    write(out, *stale, *mine)
    write(source, "notes.txt", text="the model's")
    result = quantize(source, out, "--overwrite", "--json")
    assert json.loads(result.stdout)["files_not_replaced"] == ["notes.txt"]
    assert all((out / name).read_text() == "mine" for name in mine)
    found = {str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()}
    copied = {path.name for path in source.iterdir()} - {"model.safetensors"}
    weights = ["model-00001-of-00001.safetensors", "model.safetensors.index.json"]
    assert found == {*mine, *copied, *weights}
    assert bs.hf.load(out).config.model_type == "llama"


@pytest.mark.parametrize("link", ["direct", "onward", "through a folder"])
def test_a_source_that_links_into_out_is_refused(source, tmp_path, link):
    out, links = source, tmp_path / "links"
    links.mkdir()
    (tmp_path / "door").symlink_to(out)
    for path in list(out.iterdir()):
        if link == "onward":
            path.symlink_to(path.rename(tmp_path / path.name))
        folder = "door" if link == "through a folder" else out.name
        (links / path.name).symlink_to(f"../{folder}/{path.name}")
    before = contents(tmp_path)
    result = quantize(links, out, "--overwrite")
    assert (result.exit_code, "is a link into it" in result.stderr) == (1, True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("make_link", [Path.symlink_to, Path.hardlink_to])
def test_links_from_out_into_the_source_are_not_written_through(source, tmp_path, make_link):
    write(source, "additional_chat_templates/tools.jinja", "LICENSE")
    (tmp_path / "out").mkdir()
    for path in source.iterdir():
        (Path.symlink_to if path.is_dir() else make_link)(tmp_path / "out" / path.name, path)
    before = contents(source)
    assert quantize(source, tmp_path / "out", "--overwrite").exit_code == 0
    assert contents(source) == before
    assert bs.hf.load(tmp_path / "out").is_quantized


def test_out_stays_the_folder_that_it_was(source, tmp_path, monkeypatch):
    """As a mount point must."""
    out = tmp_path / "out"
    (out / "lost+found").mkdir(parents=True)
    out.chmod(0o700)
    inode = out.stat().st_ino
    monkeypatch.chdir(out)
    for options in ([], ["--overwrite"]):
        assert quantize(source, ".", *options).exit_code == 0
        assert (out.stat().st_ino, stat.S_IMODE(out.stat().st_mode)) == (inode, 0o700)
        assert bs.hf.load(".").is_quantized
    assert not list(out.glob(".*"))


def test_a_failure_at_any_move_restores_the_old_checkpoint(source, tmp_path, monkeypatch):
    write(source, "additional_chat_templates/tools.jinja")
    quantize(source, tmp_path / "out")
    before, rename, left = contents(tmp_path), Path.rename, [0]

    def rename_or_fail(path, target):
        left[0] -= 1
        return fill_the_disk() if left[0] == 0 else rename(path, target)

    monkeypatch.setattr(Path, "rename", rename_or_fail)
    for failing in range(1, 14):  # the shard's naming, then six files out and six in
        left[0] = failing
        assert quantize(source, tmp_path / "out", "--overwrite", format="fp8").exit_code == 1
        assert contents(tmp_path) == before


def test_side_files_are_copied_or_named(source, tmp_path):
    copied = [
        "additional_chat_templates/tools.jinja",
        "tokenizer.model.v3",
        "source.spm",
        "LICENSE",
    ]
    write(source, *copied, "README.md", "onnx/model.onnx", "._tokenizer.json")
    (source / "plot.png").symlink_to("absent")
    result = quantize(source, source / "out")
    assert all((source / "out" / name).read_text() == "mine" for name in copied)
    assert "Not copied: README.md, onnx, plot.png\n" in result.stdout
    assert not list((source / "out").glob(".*"))


@pytest.mark.parametrize(
    "name", ["tokenizer.model", "additional_chat_templates", "additional_chat_templates/a.jinja"]
)
def test_a_dangling_link_is_named(source, tmp_path, name):
    (source / name).parent.mkdir(exist_ok=True)
    (source / name).symlink_to("absent")
    result = quantize(source, tmp_path / "new" / "out")
    assert result.exit_code == 1
    assert f"{name}: is a link to absent, which is missing" in result.stderr
    assert list(tmp_path.iterdir()) == [source]
