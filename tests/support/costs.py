"""What a wrong template and a hidden penalty each cost, found by mending one and asking the server again."""

import httpx2


def replies(url, bodies, **fields):
    with httpx2.Client(base_url=url, timeout=300, trust_env=False) as client:
        sent = (client.post("/v1/chat/completions", json={**body, "temperature": 0, **fields}) for body in bodies)
        return [reply.raise_for_status().json()["choices"][0]["message"]["content"] for reply in sent]


def check_costs(result, mended):
    """`mended` has, for each stage, the replies with its fault alone mended. Rows are numbered from 1."""
    assert {cause["stage"] for cause in result["causes"]} == set(mended), result["summary"]
    for cause in result["causes"]:
        stage, flips = cause["stage"], result["flipped"]
        back = {flip["index"] for flip in flips if mended[stage][flip["index"] - 1] == flip["reference"]["text"]}
        assert {flip["index"] for flip in flips if stage in flip["restored_by"]} == back, result["not_checked"]
        assert cause["restores"] == len(back)
        assert 0 < len(back) < len(flips), result["summary"]
