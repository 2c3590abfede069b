import io
import json
import subprocess
import sys
import time

import huggingface_hub.constants
import pytest
import safetensors.torch
import torch

import blockscale as bs
from blockscale.checkpoint._files import Files
from support.checkpoints import save, stored_experts

INDEX = "model.safetensors.index.json"
TENSORS = {"a.weight": torch.ones(64, 64), "b.weight": torch.zeros(64, 64)}
COMMIT = "5" * 40


def point_index_at(folder, shard):
    (folder / INDEX).write_text(json.dumps({"weight_map": {"a.weight": shard}}))


def test_one_file_opens_alone_with_the_config_beside_it(tmp_path):
    tensors = stored_experts("v4-experts", "experts", 1, 32, 32)[0]
    save(tmp_path, tensors, {"swiglu_limit": 2})
    save(tmp_path, TENSORS, shards=2)
    assert bs.Checkpoint(tmp_path / "model.safetensors").experts("experts").activation.limit == 2
    assert bs.Checkpoint(str(tmp_path / "model-1.safetensors")).weight("b").sum() == 0


def test_shards_need_no_index_unless_they_overlap(tmp_path):
    (save(tmp_path, TENSORS, shards=2) / INDEX).unlink()
    assert bs.Checkpoint(tmp_path).weight("a").sum() == 64 * 64
    safetensors.torch.save_file(TENSORS, tmp_path / "more.safetensors")
    with pytest.raises(ValueError, match=r"more\.safetensors: tensor 'a\.weight': model-0"):
        bs.Checkpoint(tmp_path)


def test_macos_leaves_hidden_files_that_are_no_shards(tmp_path):
    (save(tmp_path, TENSORS, shards=2) / INDEX).unlink()
    (tmp_path / "._model-0.safetensors").write_bytes(b"\0\5\26\7\0\2\0\0Mac OS X")
    assert bs.Checkpoint(tmp_path).weight("a").sum() == 64 * 64


def test_each_shards_header_is_parsed_once(tmp_path, monkeypatch):
    tensors, _, down = stored_experts("v4-experts", "experts", 16, 32, 32)
    opened, safe_open = [], safetensors.safe_open
    monkeypatch.setattr(
        safetensors,
        "safe_open",
        lambda path, *a, **k: opened.append(path) or safe_open(path, *a, **k),
    )
    experts = bs.Checkpoint(save(tmp_path, tensors, shards=19)).experts("experts")
    assert torch.equal(experts.down.unpack().dequantize(), down)
    assert len(opened) == len(set(opened)) == 19


def test_tensors_of_every_type_and_of_no_size(tmp_path):
    types = [torch.bool, torch.int16, torch.uint32, torch.float64, torch.complex64, torch.half]
    tensors = {str(dtype): torch.arange(-2, 4).view(2, 3).to(dtype) for dtype in types}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.ones(0, 3)}
    checkpoint = bs.Checkpoint(save(tmp_path, tensors))
    for name, tensor in tensors.items():
        got = checkpoint.weight(name)
        assert (got.dtype, got.shape, got.tolist()) == (tensor.dtype, tensor.shape, tensor.tolist())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_the_same(tmp_path, encoding):
    tensors = stored_experts("v4-experts", "experts", 1, 32, 32)[0]
    for path in save(tmp_path, tensors, {"swiglu_limit": 2}, shards=2).glob("*.json"):
        path.write_text(path.read_text() + "\n", encoding, newline="\r\n")
    assert bs.Checkpoint(tmp_path).experts("experts").activation.limit == 2


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.unlink(), "the file is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "truncated or damaged"),
        (lambda path: path.write_bytes(b""), "truncated or damaged"),
        (lambda path: path.write_text("version https://git-lfs"), "truncated or damaged"),
        (lambda path: safetensors.torch.save_file({"c": torch.ones(1)}, path), "shard lacks it"),
    ],
)
def test_a_bad_shard_spoils_only_its_own_tensors(tmp_path, spoil, cause):
    spoil(save(tmp_path, TENSORS, shards=2) / "model-1.safetensors")
    checkpoint = bs.Checkpoint(tmp_path)
    assert checkpoint.weight("a").sum() == 64 * 64
    with pytest.raises(ValueError, match=rf"model-1.safetensors: tensor 'b.weight': .*{cause}"):
        checkpoint.weight("b")


def test_a_file_that_shrinks_later_changes_nothing_that_was_read(tmp_path):
    checkpoint = bs.Checkpoint(save(tmp_path, TENSORS))
    a = checkpoint.weight("a")
    (tmp_path / "model.safetensors").write_bytes(b"")
    assert a.sum() == 64 * 64
    with pytest.raises(ValueError, match=r"model\.safetensors: tensor 'b\.weight': cannot be read"):
        checkpoint.weight("b")


def test_an_index_cannot_point_outside_its_folder(tmp_path):
    outside = save(tmp_path / "outside", TENSORS) / "model.safetensors"
    folder = save(tmp_path / "model", TENSORS, shards=2)
    (folder / "link.safetensors").symlink_to(outside)
    (folder / "door").symlink_to(outside.parent)
    for shard in (
        f"../outside/{outside.name}",
        outside,
        "link.safetensors",
        f"door/{outside.name}",
    ):
        point_index_at(folder, str(shard))
        with pytest.raises(ValueError, match=r"index\.json: tensor 'a\.weight'.*points outside"):
            bs.Checkpoint(folder)
    for shard in ("model.bin", 3, ["x"]):
        point_index_at(folder, shard)
        with pytest.raises(ValueError, match=r"is not a \.safetensors file"):
            bs.Checkpoint(folder)


def test_pickles_are_never_read(tmp_path):
    torch.save(TENSORS, tmp_path / "pytorch_model.bin")
    for path in (tmp_path, tmp_path / "pytorch_model.bin"):
        with pytest.raises(ValueError, match="pickles"):
            bs.Checkpoint(path)


@pytest.mark.parametrize("name", ["config.json", INDEX])
@pytest.mark.parametrize("text", ["{", "[]", "", "[" * 10**5], ids=len)
def test_bad_json_is_named(tmp_path, name, text):
    (save(tmp_path, TENSORS, shards=2) / name).write_text(text)
    with pytest.raises(ValueError, match=f"{name}: "):
        bs.Checkpoint(tmp_path)


def test_what_is_no_checkpoint_is_refused(tmp_path):
    for source in (tmp_path / "absent", "./absent", "absent.safetensors"):
        with pytest.raises(ValueError, match=r"absent.*no such file or folder$"):
            bs.Checkpoint(source)
    with pytest.raises(ValueError, match="must be a path or a Hub id"):
        bs.Checkpoint(None)
    with pytest.raises(ValueError, match="a revision needs a Hub id"):
        bs.Checkpoint(save(tmp_path, TENSORS), "main")


def test_a_hub_id_opens_from_the_caches_links(tmp_path, monkeypatch):
    repository = tmp_path / "models--maker--model"
    snapshot = save(repository / "snapshots" / COMMIT, TENSORS, {}, shards=2)
    for folder in ("blobs", "refs"):
        (repository / folder).mkdir()
    (repository / "refs" / "v2").write_text(COMMIT)
    for number, path in enumerate(list(snapshot.iterdir())):
        path.rename(repository / "blobs" / str(number))
        path.symlink_to(f"../../blobs/{number}")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for checkpoint in (bs.Checkpoint("maker/model", "v2"), bs.Checkpoint(snapshot)):
        assert checkpoint.weight("a").sum() == 64 * 64
    with pytest.raises(ValueError, match="maker/other: there is no such file or folder, and"):
        bs.Checkpoint("maker/other")


def test_only_the_shards_in_use_are_fetched_and_from_one_commit(tmp_path, monkeypatch):
    remote, snapshot, requests = save(tmp_path / "remote", TENSORS, shards=2), tmp_path / COMMIT, []
    snapshot.mkdir()

    def download(repository, allow_patterns, revision, tqdm_class):
        requests.append(revision)
        for path in (path for pattern in allow_patterns for path in remote.glob(pattern)):
            (snapshot / path.name).write_bytes(path.read_bytes())
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert bs.Checkpoint("maker/model").weight("b").sum() == 0
    assert {path.name for path in snapshot.iterdir()} == {INDEX, "model-1.safetensors"}
    assert requests == [None, COMMIT]


@pytest.mark.parametrize("is_slow", [False, True])
def test_only_a_slow_fetch_shows_progress(tmp_path, monkeypatch, is_slow):
    snapshot, shown = save(tmp_path / COMMIT, TENSORS), io.StringIO()

    def download(repository, tqdm_class, **_):
        with tqdm_class(total=2, file=shown) as bar:
            bar.set_description("Fetching")
            time.sleep(1.1 * is_slow)
            bar.update(2)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    Files("maker/model")
    assert "Fetching: 100%" in shown.getvalue() if is_slow else shown.getvalue() == ""


def test_importing_the_package_imports_no_model_library():
    code = "import sys, blockscale.cli; print({'transformers', 'huggingface_hub'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
