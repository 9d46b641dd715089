import hashlib

import pytest

from llava_trt import UserError
from llava_trt.requests.benchmarks.data import load_questions
from llava_trt.requests.files import catalogue
from tests.multiple_choice.files import delimited, prediction_rows, save, without
from tests.support.tiny import picture


@pytest.fixture
def mirror(server, data, tmp_path, monkeypatch):
    """Serves the small file as MMBench_DEV_EN."""
    entry = catalogue.find("MMBench_DEV_EN")._replace(md5=hashlib.md5(data.read_bytes()).hexdigest())
    monkeypatch.setattr(catalogue, "BENCHMARKS", (entry, *catalogue.BENCHMARKS))
    monkeypatch.setenv(catalogue.MIRROR_VARIABLE, server.url)
    monkeypatch.setenv("LLAVA_TRT_CACHE", str(tmp_path / "cache"))
    server.pages["/MMBench_DEV_EN.tsv"] = data.read_bytes()
    return server


def test_a_named_file_is_fetched_once_and_again_if_damaged(mirror, data, tmp_path):
    assert load_questions("mmbench-dev-en") == load_questions("MMBench_DEV_EN") == load_questions(data)
    assert len(mirror.gets) == 1
    (tmp_path / "cache" / "data" / "MMBench_DEV_EN.tsv").write_text("damaged")
    assert load_questions("MMBench_DEV_EN") == load_questions(data)


@pytest.mark.parametrize(("name", "message"), [("MMBench_DEV_EN", "official md5"), ("MMStar", "404")])
def test_a_failed_download_leaves_nothing(mirror, tmp_path, name, message):
    mirror.pages["/MMBench_DEV_EN.tsv"] += b"\n"
    with pytest.raises(UserError, match=f"{message}.*hub:{name}"):
        load_questions(name)
    assert not list((tmp_path / "cache" / "data").iterdir())


def test_an_unknown_name_suggests_close_ones():
    with pytest.raises(UserError, match="MMBench_DEV_EN"):
        load_questions("mmbench_dev")


def test_a_data_set_through_datasets(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (folder := tmp_path / "set").mkdir()
    row = {"question": "Q", "choices": ["x", "y"], "answer": 1, "image": {"bytes": picture(), "path": None}}
    save(folder / "test.parquet", [row])
    entry = catalogue.find("ScienceQA-IMG")._replace(hub=f"{folder}:test")
    monkeypatch.setattr(catalogue, "BENCHMARKS", (entry,))
    [found] = load_questions("hub:ScienceQA-IMG")[0].rows
    assert (found.options, found.answer, found.images[0].read()) == ({"A": "x", "B": "y"}, "B", picture())
    with pytest.raises(UserError, match="Cannot load"):
        load_questions(f"hub:{folder}:train")


def test_a_test_split_is_scored_if_it_has_answers(cli, server, tmp_path, monkeypatch):
    rows = [row | {"split": "test"} for row in prediction_rows(wrong={2})]
    content = delimited(without(rows, "prediction")).encode()
    server.pages["/MMBench_TEST_EN_V11.tsv"] = content
    entry = catalogue.find("MMBench_TEST_EN_V11")._replace(md5=hashlib.md5(content).hexdigest())
    monkeypatch.setattr(catalogue, "BENCHMARKS", (entry,))
    monkeypatch.setenv(catalogue.MIRROR_VARIABLE, server.url)
    monkeypatch.setattr(catalogue, "cache_dir", lambda: tmp_path)
    (tmp_path / "data").mkdir()
    save(tmp_path / "data" / "MMBench_TEST_EN_V11.tsv", without(rows, "prediction", "answer"))  # An older download.
    replies = save(tmp_path / "submission.xlsx", without(rows, "answer"))
    assert "MMBench_TEST_EN_V11" in cli("score", replies).err
    assert cli("score", replies, "--data", "MMBench_TEST_EN_V11", "--json").json["correct"] == 2
