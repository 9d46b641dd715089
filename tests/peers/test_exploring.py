"""What exploring finds in real servers. Each finding is also shown with plain HTTP, and no code of llava-trt."""

import base64
import io
import math
from contextlib import ExitStack

import httpx2
import pytest
from PIL import ExifTags, Image

import llava_trt
from eval.diagnosis import real_servers
from eval.engines import servers
from llava_trt.diagnosis.explore import explorer

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("exploring")]
STORY = "Write a long story about the town and the people in the town."


class Peer:
    def __init__(self, url, options):
        self.url, self.options = url, options

    def post(self, content=STORY, tokens=24, **settings):
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": tokens, "temperature": 0} | settings
        body |= {"model": self.options["served_model"]} if "served_model" in self.options else {}
        return httpx2.post(f"{self.url}/v1/chat/completions", json=body, timeout=600, trust_env=False)

    def text(self, **settings):
        return self.post(**settings).json()["choices"][0]["message"]["content"]

    def steps(self, content=STORY, **settings):
        return self.post(content, logprobs=True, top_logprobs=20, **settings).json()["choices"][0]["logprobs"][
            "content"
        ]

    def odds_for(self, image, **saving):
        image.save(file := io.BytesIO(), "PNG", **saving)
        shown = {
            "type": "image_url",
            "image_url": {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"},
        }
        [first] = self.steps([shown, {"type": "text", "text": "What is this?"}], tokens=1)
        return pytest.approx([one["logprob"] for one in first["top_logprobs"][:5]], abs=0.02)

    def differing(self, monkeypatch, *names):
        """Only these conditions are explored, since all of them take ten minutes here."""
        every = explorer.conditions
        chosen = lambda *limits: [one for one in every(*limits) if one.name in (explorer.TEXT, *names)]  # noqa: E731
        monkeypatch.setattr(explorer, "conditions", chosen)
        result = llava_trt.diagnose(self.url, **self.options)
        return {name: status for name, status in result["conditions"].items() if status in ("differs", "refused")}


@pytest.fixture
def start(tmp_path):
    with ExitStack() as stack:
        yield lambda name: Peer(*stack.enter_context(real_servers.serving(name, tmp_path, 1))[:2])


def drawing(size=(256, 64)):
    image = Image.new("RGB", size, (200, 30, 30))
    image.paste((10, 200, 90), (0, 0, size[0] // 2, size[1]))
    return image


def reading_of_transparency(peer):
    """Whether a transparent colour is ignored, and whether an alpha channel that says the same is."""
    image = drawing()
    with_alpha = image.convert("RGBA")
    with_alpha.paste((10, 200, 90, 0), (0, 0, 128, 64))
    opaque = peer.odds_for(image).expected
    return opaque == peer.odds_for(image, transparency=(10, 200, 90)), opaque == peer.odds_for(with_alpha)


def test_vllm_ignores_a_transparent_colour(start, monkeypatch):
    peer, name = start("vllm"), "a PNG file's transparent colour"
    assert reading_of_transparency(peer) == (True, False)
    assert peer.differing(monkeypatch, name, "top_p", "a stop string") == {name: "differs"}


def test_llama_server_ignores_exif_and_samples_otherwise(start, monkeypatch):
    peer, exif = start("llama-server"), Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    assert peer.odds_for(drawing((512, 64)), exif=exif).expected == peer.odds_for(drawing((512, 64)))

    assert peer.text(repetition_penalty=2) == peer.text() != peer.text(repeat_penalty=2)

    # Its likeliest token loses, though only the prompt has had that token.
    steps = peer.steps("Say this again: the old town keeps the old bread in the old house.", frequency_penalty=2)
    chosen = [step["token"] for step in steps]
    assert any(step["top_logprobs"][0]["token"] not in chosen[: at + 1] for at, step in enumerate(steps))

    def is_beyond_the_nucleus(step):
        weights = [math.exp(one["logprob"] / 0.5) for one in step["top_logprobs"]]
        return sum(weight for weight in weights if weight > math.exp(step["logprob"] / 0.5)) > 0.6 * sum(weights)

    sampled = peer.steps(tokens=96, temperature=0.5, top_p=0.5, top_k=20, min_p=0, seed=1)
    assert any(map(is_beyond_the_nucleus, sampled))

    names = "an EXIF rotation", "both top_p and a temperature", "frequency_penalty", "repetition_penalty"
    assert peer.differing(monkeypatch, *names, "top_p", "top_k") == dict.fromkeys(names, "differs")


def test_transformers_serve_ignores_the_temperature_and_fails_on_a_stop_string(start, monkeypatch):
    peer = start("transformers")
    assert peer.text(temperature=2, seed=1) == peer.text(temperature=2, seed=2) == peer.text()
    assert peer.post(stop=["town"]).status_code == 500
    # It is taken for a repetition penalty, which falls on the prompt's tokens too.
    repeating = {"content": "Repeat after me: Paris Paris Paris Paris Paris Paris Paris Paris", "tokens": 1}
    assert peer.text(**repeating, frequency_penalty=2) != peer.text(**repeating)

    peer.options |= {"reference": peer.options["served_model"], "search_seconds": 0, "prompt": "Hello", "threads": 1}
    assert peer.differing(monkeypatch, "a temperature above 0", "frequency_penalty", "a stop string") == {
        "a temperature above 0": "differs",
        "frequency_penalty": "differs",
        "a stop string": "refused",
    }


@pytest.mark.skipif(not (servers.MLX_VLM / "installed").exists(), reason="mlx-vlm needs micromamba to install")
def test_mlx_vlm_ignores_stop_and_min_p_and_samples_alike_and_reads_transparency_in_two_ways(start, monkeypatch):
    peer = start("mlx-vlm")
    whole = peer.text(tokens=8)
    assert peer.text(tokens=8, stop=[whole.split()[2]]) == whole
    assert peer.text(tokens=12, temperature=1.5) == peer.text(tokens=12, temperature=1.5) != peer.text(tokens=12)
    sampled = peer.steps(tokens=12, temperature=1, min_p=0.9, seed=1)
    assert any(step["logprob"] < step["top_logprobs"][0]["logprob"] - 1 for step in sampled)
    assert reading_of_transparency(peer) == (False, True)

    names = "a stop string", "min_p", "no seed", "a PNG file's transparent colour"
    assert peer.differing(monkeypatch, *names) == dict.fromkeys(names, "differs")
