import json

import pytest

from eval.accuracy import reproduce_mmbench
from vision import towers


@pytest.mark.peers
def test_the_tower_benchmark_measures_each_tower_and_says_what_it_could_not(monkeypatch, capsys):
    monkeypatch.setattr(towers, "SETTINGS", [("hf", "float32"), ("hf", "bfloat16"), ("hf", "int8")])
    assert towers.main(["--size", "tiny", "--repeats", "1", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [row["tower"] for row in rows[::3]] == ["CLIP", "SigLIP", "OpenCLIP"]
    assert all(1e-3 < row["error"] < 0.1 for row in rows[1::3])
    assert all("--vision-weights" in row["unavailable"] for row in rows[2::3])


def test_the_reproduction_runs_both_languages_on_both_sides(checkpoints, benchmark, tmp_path, capsys):
    flags = {"--model": checkpoints("original"), "--en": benchmark, "--cn": benchmark, "-o": tmp_path}
    flags |= {"--backend": "onnx", "--dtype": "float32", "--max-new-tokens": 2}
    assert reproduce_mmbench.main([*(str(word) for pair in flags.items() for word in pair), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    for entry in (result["en"], result["cn"]):
        assert (entry["hf"]["backend"], entry["engine"]["backend"], entry["engine"]["rows"]) == ("hf", "onnx", 3)
        assert (entry["published"], entry["comparison"]["right_to_wrong"]) == (None, 0)
    reproduce_mmbench.show(result)
    assert "CN" in capsys.readouterr().out
