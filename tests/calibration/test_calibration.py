"""`build --calibrate` and `--max-kl`, on tiny models."""

import base64
import json
import shlex

import numpy as np
import pytest
import torch
import transformers

import llava_trt
from eval.planted import quiz
from llava_trt.backends.hf.precision import write_restored
from llava_trt.calibration import passes, requests, samples
from llava_trt.calibration.choosing import Offer, choices_for, ladder, smallest_that_fits
from llava_trt.calibration.decoder import Layer
from llava_trt.calibration.margin import estimate
from llava_trt.calibration.rounding import Evidence, Product
from llava_trt.checkpoint.reader import read_checkpoint
from llava_trt.checkpoint.source import locate
from llava_trt.engine.manifest import read_manifest
from llava_trt.graphs.quantize import Scheme, round_trip
from llava_trt.graphs.weight_plan import HEAD_PRODUCT
from llava_trt.language.request import LanguageRequest
from llava_trt.language.sampling import Sampling
from llava_trt.numerics.metrics import kl_divergence
from llava_trt.requests.benchmarks.data import load_questions
from llava_trt.requests.benchmarks.prompts import to_conversation
from llava_trt.requests.groups import FEWEST_GROUPS
from tests.support import tiny

SMALL = {"max_seq_len": 256, "max_batch_size": 1}


@pytest.fixture(autouse=True)
def short_replies(monkeypatch):
    monkeypatch.setattr(requests, "OWN_REPLY_TOKENS", 8)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return quiz.write_questions(tmp_path_factory.mktemp("data") / "questions.tsv", 40)


@pytest.fixture
def build(cli, checkpoints, data, tmp_path):
    def run(*flags, name="engine", model="llava", calibrate=True):
        flags += ("--calibrate", data, "--max-new-tokens", 8) * calibrate
        return cli("build", checkpoints(model), "-o", tmp_path / name, "--max-seq-len", 256, *flags)

    return run


def decoder_bytes(folder):
    return (folder / "decoder.weights").stat().st_size


@pytest.mark.parametrize("changes", [{}, {"model_type": "qwen2"}, {"model_type": "mistral", "sliding_window": 5}])
def test_the_layers_compute_what_transformers_does(tmp_path, changes):
    checkpoint = read_checkpoint(locate(str(tiny.text(tmp_path, **changes))))
    decoder = checkpoint.description.decoder
    x = embeds = torch.randn(12, decoder.hidden_size, generator=torch.Generator().manual_seed(0))
    *layers, head = (Layer(checkpoint.weights, decoder, index) for index in range(decoder.layers + 1))
    for layer in layers:
        x = layer(x, lengths := [4, 8])
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    expected = torch.cat([model(inputs_embeds=one[None]).logits[0] for one in embeds.split(lengths)])
    assert torch.allclose(head.norm(x) @ head.matrices[HEAD_PRODUCT].T, expected, atol=1e-4)


@pytest.mark.parametrize(("bits", "inputs"), [(4, 128), (8, 256), (4, 72)])
def test_rounding_beats_the_nearest_value_on_inputs_that_it_did_not_see(bits, inputs):
    draw = np.random.default_rng(0)
    weight, mixing = (draw.standard_normal((rows, inputs), np.float32) for rows in (48, 16))
    x = draw.standard_normal((1000, 16), np.float32) @ mixing + draw.standard_normal((1000, inputs), np.float32)
    product = Product(torch.tensor(weight), Evidence(torch.tensor(x[:800]), torch.ones(800), torch.full((48,), 1 / 48)))
    plain = Scheme(bits, 32, rotated=inputs % 32 == 0)
    scheme = Scheme(bits, 32, plain.rotated, product.gains())
    write_restored(product.round(scheme)[0], scheme, ours := torch.empty(weight.shape))
    errors = [np.square(x[800:] @ (rounded - weight).T).mean() for rounded in (ours.numpy(), round_trip(weight, plain))]
    assert errors[0] < 0.5 * errors[1]


def test_the_ladder_spends_bytes_where_they_remove_most():
    small, large = choices_for(32)

    def offers(cost):
        return [Offer(choice=small, nbytes=10, cost=cost), Offer(choice=large, nbytes=20, cost=0.1)]

    rungs = ladder({"mild": offers(1), "touchy": offers(9), "exact": offers(0)})
    assert [[name for name, choice in rung.plan.items() if choice == large] for rung in rungs] == [
        [],
        ["touchy"],
        ["mild", "touchy"],
    ]


@pytest.mark.parametrize("kind", ["int4", "int8"])
def test_a_calibrated_engine_is_checked_no_larger_and_nearer_the_original(build, models, tmp_path, kind):
    built = build("--weights", kind, "--json")
    assert (built.status, built.json["self_check"]["status"], built.json["weights"]) == (0, "passed", kind)
    plain = models("llava", weights=kind, **SMALL)
    # In a model this small, the padding before each tensor is most of the file.
    assert decoder_bytes(tmp_path / "engine") <= decoder_bytes(plain.folder) + 13 * 4096

    def logits(model):
        asked = [model.generate("Which?", [tiny.picture(seed)], max_new_tokens=1, logits=True) for seed in range(8)]
        return np.concatenate([reply.raw_logits for reply in asked])

    with llava_trt.load(tmp_path / "engine") as engine:
        ours, theirs = (kl_divergence(logits(models("llava")), logits(model)).mean() for model in (engine, plain))
    assert ours < theirs


def test_a_budget_is_met_a_looser_one_is_smaller_and_an_impossible_one_fails(build, tmp_path):
    impossible = build("--max-kl", 1e-12, name="nearest")
    assert impossible.status == 1
    assert "over --max-kl 1e-12" in impossible.out
    nearest = read_manifest(tmp_path / "nearest").calibration
    assert {choice.bits for choice in nearest.plan.values()} == {8}
    built = build("--max-kl", budget := 20 * nearest.held_back.kl, "--json")
    assert built.status == 0
    assert nearest.held_back.kl < built.json["calibration"]["held_back"]["kl"] <= budget
    assert decoder_bytes(tmp_path / "engine") < decoder_bytes(tmp_path / "nearest")
    assert "30 requests (30 different pictures or questions)" in built.err
    # The mean alone would pass this.
    unproven = build("--max-kl", 1.5 * nearest.held_back.kl, name="unproven")
    assert (unproven.status, f"may be up to {nearest.held_back.kl_bound:.3g}" in unproven.out) == (1, True)
    assert read_manifest(tmp_path / "engine").fingerprint != read_manifest(tmp_path / "nearest").fingerprint


def test_a_killed_calibration_goes_on_and_gives_the_same_engine(checkpoints, data, tmp_path, monkeypatch):
    def run(name):
        monkeypatch.setenv("LLAVA_TRT_CACHE", str(tmp_path / f"{name}-cache"))
        return llava_trt.build(
            checkpoints("llava"), tmp_path / name, weights="int4", calibrate=data, max_new_tokens=8, **SMALL
        )

    whole, real, rounded = run("whole"), passes.Passes._round, []

    def dying(self, index):
        if index == 0 and 0 not in rounded:
            rounded.append(0)
            raise KeyboardInterrupt
        rounded.append(index)
        real(self, index)

    monkeypatch.setattr(passes.Passes, "_round", dying)
    with pytest.raises(KeyboardInterrupt):
        run("broken")
    monkeypatch.setattr(samples, "_answer", None)
    resumed = run("broken")
    assert rounded == [3, 2, 1, 0, 0]
    assert read_manifest(resumed).fingerprint == read_manifest(whole).fingerprint
    assert (resumed / "decoder.weights").read_bytes() == (whole / "decoder.weights").read_bytes()


def test_with_no_data_the_model_writes_its_own_and_says_so(build):
    built = build("--max-kl", 0.5, model="text", calibrate=False)
    assert built.status == 0
    assert "texts of the model's own" in built.out


def test_an_accepted_engine_keeps_its_budget_on_fresh_requests(build, models, tmp_path):
    assert build("--max-kl", budget := 0.01).status == 0
    fresh = quiz.write_questions(tmp_path / "fresh.tsv", 80)
    asked = [to_conversation(question.rows[0], "llava-chat") for question in load_questions(fresh)[40:]]

    def logits(model):
        prepared = map(models("llava").pipeline.prepare, asked)
        given = (LanguageRequest(*one, Sampling(max_new_tokens=1), raw_logits=True) for one in prepared)
        return np.concatenate([model.pipeline.submit(request).result().raw_logits for request in given])

    with llava_trt.load(tmp_path / "engine") as engine:
        assert budget / 20 < kl_divergence(logits(models("llava")), logits(engine)).mean() < budget


def test_the_margin_covers_heavy_tails_and_narrows_with_evidence():
    draw = np.random.default_rng(0)

    def estimates(count):  # Of a mean of 1.
        values = draw.normal(size=(400, count, 1)) ** 2 * draw.lognormal(-0.25, 0.5**0.5, (400, count, 1))
        return np.array([estimate(sample, range(count)).bound for sample in values])

    few, many = estimates(FEWEST_GROUPS), estimates(120)
    assert max((few < 1).mean(), (many < 1).mean()) <= 0.05
    assert np.median(many) < 1.6 < 2 < np.median(few)


def test_more_tokens_or_rotations_of_the_same_questions_are_no_more_evidence():
    values = np.random.default_rng(0).lognormal(size=(30, 1))
    repeated = estimate(np.tile(values, (4, 50)), [*range(30)] * 4)
    assert repeated.bound == pytest.approx(estimate(values, range(30)).bound)


def test_a_plan_that_passes_by_luck_below_a_failure_is_not_chosen():
    small, large = choices_for(32)
    offers = {
        str(power): [Offer(choice=small, nbytes=1, cost=2.0**power), Offer(choice=large, nbytes=2, cost=0.1)]
        for power in range(8)
    }
    rungs = ladder(offers)
    assert smallest_that_fits(rungs, lambda rung: rung is not rungs[6]) is rungs[7]
    assert smallest_that_fits(rungs, lambda _: True) is rungs[0]


@pytest.mark.parametrize(("max_kl", "counts"), [(None, (30, 10)), (0.05, (10, 30))])
def test_no_image_is_on_both_sides(data, max_kl, counts):
    options = requests.CalibrationOptions(calibrate=data, max_kl=max_kl)
    chosen = requests.choose_requests(options)
    taught, held = ({case.row.images[0].digest for _, case in side} for side in (chosen.taught, chosen.held_back))
    assert (len(taught), len(held), taught & held) == (*counts, set())


def rotations(folder):
    """Each rotation has its own copy of the picture, with other bytes."""
    rows = ["index\tquestion\tA\tB\tanswer\timage"]
    for number in range(1, 26):
        for turn, cells in enumerate(("cat\tdog\tA", "dog\tcat\tB")):
            picture = base64.b64encode(tiny.picture(number, format=("PNG", "JPEG")[turn])).decode()
            rows.append(f"{number + turn * 10**6}\twhat is this\t{cells}\t{picture}")
    (path := folder / "rotations.tsv").write_text("\n".join(rows))
    return path


def write_log(folder, rows):
    (path := folder / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return path


def chats(folder):
    later = [{"role": "assistant", "content": "a cat"}, {"role": "user", "content": "describe"}]
    rows = [[{"role": "user", "content": f"what is {number}"}, *more] for number in range(25) for more in ([], later)]
    return write_log(folder, [{"messages": messages} for messages in rows])


def one_picture(folder):
    (folder / "cat.png").write_bytes(tiny.picture())
    return write_log(folder, [{"image": "cat.png", "prompt": f"what is {number}"} for number in range(50)])


@pytest.mark.parametrize(("write", "count"), [(rotations, 25), (chats, 25), (one_picture, 1)])
def test_a_budget_on_too_little_is_refused_before_the_model_is_looked_for(cli, tmp_path, write, count):
    refused = cli(
        "build", tmp_path / "absent", "-o", tmp_path / "engine", "--max-kl", 0.05, "--calibrate", write(tmp_path)
    )
    assert refused.status == 2
    assert all(words in refused.err for words in ("at least 40", f"gives {count}.", f"{40 - count} more")), refused.err


def test_requests_that_cannot_be_run_are_no_evidence(build, tmp_path, monkeypatch):
    monkeypatch.setattr(passes.Passes, "offers", None)
    log = write_log(tmp_path, [{"prompt": f"{number}" + " what" * 600 * (number > 3)} for number in range(40)])
    refused = build("--max-kl", 0.05, "--calibrate", log, "--max-new-tokens", 1, calibrate=False)
    assert (refused.status, "needs 30 held-back pictures or questions, and only" in refused.err) == (2, True)


@pytest.mark.peers
@pytest.mark.parametrize("damage", [lambda data: data[:-64] + bytes(64), lambda data: data[:9], None])
def test_a_damaged_cache_is_made_again(build, tmp_path, monkeypatch, damage):
    monkeypatch.setenv("LLAVA_TRT_CACHE", str(tmp_path / "cache"))
    build("--weights", "int8", "--limit", 4, name="first", model="idefics3")
    (file,) = tmp_path.glob("cache/calibrations/*/decoder.lm_head.8*")
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    assert "is damaged" in build("--weights", "int8", "--limit", 4, model="idefics3").err
    assert len({(tmp_path / name / "decoder.weights").read_bytes() for name in ("first", "engine")}) == 1


def test_a_log_about_one_image_is_taken_less_its_overlong_request(build, tmp_path):
    (tmp_path / "cat.png").write_bytes(tiny.picture())
    rows = [{"id": f"r{count}", "image": "cat.png", "prompt": "what " * count} for count in (*range(1, 8), 600)]
    log = write_log(tmp_path, rows)
    built = build("--weights", "int8", "--calibrate", log, "--max-new-tokens", 2, calibrate=False)
    assert (built.status, "Request r600 is left out" in built.err) == (0, True)


def test_only_a_quantised_manifest_has_the_new_format_and_the_last_still_opens(build, models, tmp_path):
    build("--weights", "int8")
    ours, plain = (
        json.loads((at / "llava-trt-engine.json").read_text()) for at in (tmp_path / "engine", models("llava").folder)
    )
    assert (ours["format_version"], plain["format_version"], "calibration" in plain) == (4, 1, False)
    del ours["calibration"]["held_back"]["groups"], ours["calibration"]["held_back"]["kl_bound"]
    (tmp_path / "engine" / "llava-trt-engine.json").write_text(json.dumps(ours | {"format_version": 2}))
    llava_trt.load(tmp_path / "engine").close()


@pytest.mark.peers
def test_the_diagnosis_gives_a_command_that_meets_its_budget(cli, models, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ("--data", data, "--max-new-tokens", 4, "--max-flips", 1, "--allow-kl", 0.005, "--json")
    before = cli("diagnose", models("llava", weights="int4", **SMALL).folder, *flags, "-o", "before")
    (cause,) = before.json["causes"]
    assert (before.status, "the error grows most in layer" in cause["evidence"]) == (1, True)
    assert cli(*shlex.split(cause["fix"].partition(": llava-trt ")[2])).status == 0
    after = cli("diagnose", "calibrated", *flags, "-o", "after")
    assert (after.status, "Calibration expects" in after.json["causes"][0]["evidence"]) == (0, True)
    assert after.json["causes"][0]["fix"].startswith("Nothing")
    assert read_manifest(tmp_path / "calibrated").settings.max_seq_len == 256


@pytest.mark.parametrize(
    ("flags", "calibrate", "message"),
    [
        ((), True, "needs a size or a budget"),
        (("--max-kl", 0.1, "--backend", "trtllm"), True, "trtllm back end cannot take --calibrate"),
        (("--max-kl", 0.1, "--backend", "tensorrt"), False, "--max-kl cannot apply"),
        (("--max-kl", 0.1, "--tp-size", 2), False, "--tp-size"),
        (("--weights", "int8-per-channel"), True, "--calibrate rounds weights in blocks"),
        (("--max-kl", 0), True, "Invalid --max-kl: Input should be greater than 0."),
        (("--no-tiling",), False, "--no-tiling applies to the requests of --calibrate"),
        (("--max-kl", 0.05, "--limit", 4), True, "at least 40 different"),
        (("--weights", "int4", "--limit", 3), True, "at least 4 different"),
        (("--weights", "int4", "--calibrate", "missing.tsv"), False, "missing.tsv"),
    ],
)
def test_what_cannot_be_honoured_is_refused(build, tmp_path, flags, calibrate, message):
    refused = build(*flags, calibrate=calibrate)
    assert (refused.status, message in refused.err, (tmp_path / "engine").exists()) == (2, True, False), refused.err
