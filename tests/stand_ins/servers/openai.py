"""A plain OpenAI server, which the other stand-ins extend."""

import dataclasses
from itertools import groupby

import numpy as np

from llava_trt.errors import UserError
from llava_trt.language.request import Capability, LanguageRequest
from llava_trt.numerics.metrics import log_softmax
from llava_trt.prompt.conversation import Conversation, Message, Prompt
from llava_trt.prompt.placeholders import image_spans
from llava_trt.server.vocabulary import Vocabulary
from llava_trt.vision.sources import parse_data_url
from tests.stand_ins.json_server import Refusal


class OpenAi:
    """Chat completions with log-probabilities, and nothing else."""

    owner = "somebody"
    strict = True

    def __init__(self, model, continues=True, max_top_logprobs=20, message=None, log=None):
        """`message` makes a message's fields from a reply's text, as a parser does. `log` collects (path, body)."""
        self.model, self.pipeline, self.vocabulary = model, model.pipeline, Vocabulary(model)
        self.continues, self.max_top_logprobs = continues, max_top_logprobs
        self.message = message or (lambda text: {"content": text})
        self.log = [] if log is None else log

    def routes(self):
        card = {"id": "stand-in", "owned_by": self.owner}
        return {"/v1/models": lambda _: {"data": [card]}, "/v1/chat/completions": self.chat}

    def handle(self, path, body):
        self.log.append((path, body))
        if path not in self.routes():
            raise Refusal("Not Found", 404)
        try:
            return self.routes()[path](body)
        except UserError as error:
            raise Refusal(str(error)) from None

    def check_fields(self, body, *known):
        unknown = body.keys() - {"model", "temperature", "max_tokens", "logprobs", *known}
        if unknown if self.strict else unknown & {"continue_final_message"}:
            raise Refusal(f"Extra inputs are not permitted: {sorted(unknown)}")

    def chat(self, body):
        return self.chat_reply(self.run_chat(body))

    def run_chat(self, body, prompt_top=None):
        continuing = ["continue_final_message"] * self.continues
        self.check_fields(body, "messages", "top_logprobs", "add_generation_prompt", *continuing)
        prepared = self.prepare_chat(conversation := self.conversation(body))
        tops = body.get("top_logprobs"), prompt_top
        return self.run(
            *prepared, body["max_tokens"], *tops, conversation.continue_final, body.get("repetition_penalty")
        )

    def conversation(self, body):
        messages = tuple(Message(message["role"], _parts(message["content"])) for message in body["messages"])
        return Conversation(messages, continue_final=body.get("continue_final_message", False))

    def prepare_chat(self, conversation):
        return self.pipeline.prepare(conversation)

    def run(self, prompt, embeds, max_tokens, top, prompt_top=None, mid_text=True, penalty=None, **wants):
        """With no repetition `penalty`, the model's default applies."""
        if max(top or 0, prompt_top or 0) > self.max_top_logprobs:
            raise Refusal("More logprobs were asked for than this server allows.")
        if prompt_top and Capability.PROMPT_LOGITS in self.pipeline.language.capabilities:
            wants["logit_positions"] = tuple(range(len(prompt.token_ids) - 1))
        sampling = self.pipeline.sampling.override(temperature=0, max_new_tokens=max_tokens, repetition_penalty=penalty)
        stream = self.model.submit(LanguageRequest(prompt, embeds, sampling, raw_logits=bool(top), **wants), mid_text)
        reply, logits = stream.result(), stream.tokens.prefill.logits
        steps = _ranked(reply.token_ids, reply.raw_logits, top) if top else None
        odds = None if logits is None else _ranked(prompt.token_ids[1:], logits, prompt_top)
        return _Run(prompt, reply, steps, odds)

    def prepare_ids(self, ids, urls=()):
        """Each image's one placeholder becomes what the model's own prompt has for that image."""
        files = [image_file(url) for url in urls]
        markups, expanded = iter(map(self.markup, files)), []
        placeholder = self.placeholder(files[0]) if files else None
        if ids.count(placeholder) != len(files):
            raise Refusal(f"Expected {len(files)} image placeholders.")
        for token in ids:
            expanded += next(markups) if token == placeholder else [token]
        return self.prepare_prompt(Prompt(tuple(expanded), image_spans(expanded, placeholder)), files)

    def prepare_prompt(self, prompt, files):
        pipeline = dataclasses.replace(self.pipeline, prompt=lambda *_: prompt)
        return pipeline.prepare(Conversation((Message("user", tuple(files)),)))

    def raw_ids(self, *parts):
        layouts = [self.pipeline.preprocess(self.pipeline.image(part)).layout for part in parts if part != ""]
        return list(self.pipeline.prompt(Conversation((Message("user", parts),), raw=True), layouts).token_ids)

    def markup(self, file):
        return self.raw_ids(file)[len(self.raw_ids("")) :]

    def placeholder(self, file):
        return max((len(list(run)), token) for token, run in groupby(self.markup(file)))[1]

    def run_embeds(self, rows, max_tokens, top):
        embeds = self.pipeline.hand_over(np.asarray(rows, np.float32))
        return self.run(Prompt((0,) * len(embeds)), embeds, max_tokens, top, injected=True, has_token_ids=False)

    def spelling(self, token):
        return self.token_bytes(token).decode(errors="replace")

    def token_bytes(self, token):
        return self.vocabulary.tokens.decode_bytes([token]) or b"\xff"  # llguidance keeps that byte for itself.

    def chat_logprobs(self, run):
        def entry(token, logprob):
            return {"token": self.spelling(token), "logprob": logprob, "bytes": list(self.token_bytes(token))}

        steps = run.steps or ()
        content = [{**entry(*chosen), "top_logprobs": [entry(*rival) for rival in top]} for chosen, top in steps]
        return {"content": content} if content else None

    def chat_reply(self, run):
        return run.with_choice(message=self.message(run.reply.text), logprobs=self.chat_logprobs(run))

    def text_reply(self, run, name):
        logprobs = run.steps and {
            "tokens": [name(token) for (token, _), _ in run.steps],
            "token_logprobs": [logprob for (_, logprob), _ in run.steps],
            "top_logprobs": [{name(token): value for token, value in top} for _, top in run.steps],
        }
        return run.with_choice(text=run.reply.text, logprobs=logprobs)


@dataclasses.dataclass
class _Run:
    prompt: Prompt
    reply: object
    steps: list | None
    odds: list | None

    @property
    def prompt_ids(self):
        return list(self.prompt.token_ids)

    def with_choice(self, **fields):
        choice = {**fields, "finish_reason": self.reply.finish_reason}
        return {"choices": [choice], "usage": {"prompt_tokens": len(self.prompt_ids)}}


def _ranked(tokens, logits, top):
    """For each token: (its id, its log-probability), and the same for the likeliest."""
    steps = []
    for token, row in zip(tokens, logits, strict=True):
        values = np.maximum(log_softmax(row), -9999)
        likeliest = np.argsort(-values, kind="stable")[:top].tolist()
        steps.append(((token, float(values[token])), [(rival, float(values[rival])) for rival in likeliest]))
    return steps


def image_file(url):
    return parse_data_url(url, 2**30)


def _parts(content):
    if isinstance(content, str):
        return (content,)
    return tuple(part["text"] if part["type"] == "text" else image_file(part["image_url"]["url"]) for part in content)
