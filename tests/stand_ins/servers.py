"""Stand-ins for other people's servers: each one's routes and fields, as its source has them, over one of our models.

None of the real servers has run against these tests.
"""

import base64
import dataclasses
import io
from contextlib import contextmanager
from itertools import groupby

import numpy as np

from llava_trt.errors import UserError
from llava_trt.language.request import Capability, LanguageRequest
from llava_trt.numerics.metrics import log_softmax
from llava_trt.prompt.conversation import Conversation, Message, Prompt
from llava_trt.prompt.placeholders import image_spans
from llava_trt.server.vocabulary import Vocabulary
from llava_trt.vision.sources import parse_data_url
from tests.stand_ins.json_server import Refusal, json_server


@contextmanager
def stand_in_server(kind, model, **options):
    """Yield the URL of a stand-in for openai, vllm, sglang or trtllm. `options` are those of `OpenAi`."""
    with json_server(KINDS[kind](model, **options).handle) as url:
        yield url


class OpenAi:
    """Chat completions with log-probabilities, and nothing else."""

    owner = "somebody"
    strict = True

    def __init__(self, model, continues=True, max_top_logprobs=20, embeds=True, images_with_ids=True, log=None):
        """`embeds` and `images_with_ids` stand for the flags that enable those. `log` collects (path, body)."""
        self.model, self.pipeline, self.vocabulary = model, model.pipeline, Vocabulary(model)
        self.continues, self.max_top_logprobs = continues, max_top_logprobs
        self.embeds, self.images_with_ids = embeds, images_with_ids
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
        messages = tuple(Message(message["role"], _parts(message["content"])) for message in body["messages"])
        conversation = Conversation(messages, continue_final=body.get("continue_final_message", False))
        prepared = self.pipeline.prepare(conversation)
        tops = body.get("top_logprobs"), prompt_top
        return self.run(*prepared, body["max_tokens"], *tops, conversation.continue_final, _penalty(body))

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
        return _Run(list(prompt.token_ids), reply, steps, odds)

    def prepare_ids(self, ids, urls=()):
        """Each image's one placeholder becomes what the model's own prompt has for that image."""
        files = [_file(url) for url in urls]
        markups, expanded = iter(map(self.markup, files)), []
        placeholder = self.placeholder(files[0]) if files else None
        if ids.count(placeholder) != len(files):
            raise Refusal(f"Expected {len(files)} image placeholders.")
        for token in ids:
            expanded += next(markups) if token == placeholder else [token]
        prompt = Prompt(tuple(expanded), image_spans(expanded, placeholder))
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
        return self.vocabulary.tokens.decode_bytes([token]).decode(errors="replace")

    def chat_logprobs(self, run):
        def entry(token, logprob):
            data = list(self.vocabulary.tokens.decode_bytes([token]))
            return {"token": self.spelling(token), "logprob": logprob, "bytes": data}

        steps = run.steps or ()
        content = [{**entry(*chosen), "top_logprobs": [entry(*rival) for rival in top]} for chosen, top in steps]
        return {"content": content} if content else None

    def chat_reply(self, run):
        return run.with_choice(message={"content": run.reply.text}, logprobs=self.chat_logprobs(run))

    def text_reply(self, run, name):
        logprobs = run.steps and {
            "tokens": [name(token) for (token, _), _ in run.steps],
            "token_logprobs": [logprob for (_, logprob), _ in run.steps],
            "top_logprobs": [{name(token): value for token, value in reversed(top)} for _, top in run.steps],
        }
        return run.with_choice(text=run.reply.text, logprobs=logprobs)


class Trtllm(OpenAi):
    owner = "tensorrt_llm"

    def __init__(self, model, continues=False, **options):
        super().__init__(model, continues, **options)

    def routes(self):
        return super().routes() | {"/v1/completions": self.completions}

    def completions(self, body):
        self.check_fields(body, "prompt")
        run = self.run(*self.prepare_ids(body["prompt"]), body["max_tokens"], body.get("logprobs"))
        return self.text_reply(run, self.spelling)


class Vllm(OpenAi):
    owner = "vllm"
    strict = False

    def routes(self):
        return super().routes() | {
            "/v1/completions": self.completions,
            "/detokenize": lambda body: {"prompt": "".join(map(self.spelling, body["tokens"]))},
            "/inference/v1/generate": self.generate,
        }

    def with_fields(self, reply, run, body, in_choice=False):
        def by_id(chosen, top):
            return {token: {"logprob": value, "decoded_token": self.spelling(token)} for token, value in (chosen, *top)}

        holder = reply["choices"][0] if in_choice else reply
        holder["prompt_logprobs"] = run.odds and [None, *(by_id(*step) for step in run.odds)]
        if body.get("return_token_ids"):
            holder["prompt_token_ids"], reply["choices"][0]["token_ids"] = run.prompt_ids, run.reply.token_ids
        return reply

    def chat(self, body):
        run = self.run_chat(body, body.get("prompt_logprobs"))
        return self.with_fields(self.chat_reply(run), run, body)

    def completions(self, body):
        """`prompt_embeds` and `prompt` are a prompt each, even where `prompt` is empty."""
        prompt, encoded = body.get("prompt"), body.get("prompt_embeds")
        max_tokens, top, prompt_top = body["max_tokens"], body.get("logprobs"), body.get("prompt_logprobs")
        if encoded is None and prompt in (None, ""):
            raise Refusal("Either prompt or prompt_embeds must be provided and non-empty.")
        if encoded is not None and body.get("echo"):
            raise Refusal("Echo is unsupported with prompt embeds.")
        if encoded is not None and prompt_top is not None:
            raise Refusal("prompt_logprobs is not compatible with prompt embeds.")
        runs = [] if encoded is None else [self.run_embeds(self.read_rows(encoded), max_tokens, top)]
        if prompt is not None:
            if not (ids := self.model.tokenizer.encode(prompt).ids if isinstance(prompt, str) else prompt):
                raise Refusal("The decoder prompt cannot be empty")
            runs.append(self.run(*self.prepare_ids(ids), max_tokens, top, prompt_top, penalty=_penalty(body)))
        name = "token_id:{}".format if body.get("return_tokens_as_token_ids") else self.spelling
        choices = [self.with_fields(self.text_reply(run, name), run, body, True)["choices"][0] for run in runs]
        return {"choices": choices, "usage": {"prompt_tokens": sum(len(run.prompt_ids) for run in runs)}}

    def read_rows(self, encoded):
        if not self.embeds:
            raise Refusal("You must set `--enable-prompt-embeds` to input `prompt_embeds`.")
        if not (content := base64.b64decode(encoded)).startswith(b"PK"):
            raise Refusal("`prompt_embeds` could not be deserialized as a torch tensor.")
        import torch

        rows = torch.load(io.BytesIO(content), weights_only=True)
        if not rows.is_floating_point() or rows.shape[1:] != (self.pipeline.language.limits.hidden_size,):
            raise Refusal("`prompt_embeds` must be floating-point rows of the model's hidden_size.")
        return rows

    def generate(self, body):
        """Unlike chat and completions, this route takes no default penalty from generation_config.json."""
        if not self.images_with_ids:
            message = "Scale-out endpoints are disabled. Restart vllm serve with --enable-scale-out to enable them."
            raise Refusal(message, 403)
        sampling = body["sampling_params"]
        prepared = self.prepare_ids(body["token_ids"], [part["url"] for part in body.get("content_parts", ())])
        tops = sampling.get("logprobs"), sampling.get("prompt_logprobs")
        run = self.run(*prepared, sampling["max_tokens"], *tops, penalty=_penalty(sampling) or 1.0)
        return self.with_fields(run.with_choice(text=run.reply.text, logprobs=self.chat_logprobs(run)), run, body)


class SGLang(OpenAi):
    owner = "sglang"
    strict = False

    def routes(self):
        settings = self.model.settings
        about = {"dtype": settings.dtype, "quantization": settings.weights, "disable_radix_cache": self.embeds}
        return super().routes() | {"/generate": self.generate, "/server_info": lambda _: about}

    def meta_info(self, run):
        def triples(pairs):
            return [[value, token, self.spelling(token)] for token, value in pairs]

        return {
            "finish_reason": {"type": run.reply.finish_reason},
            "prompt_tokens": len(run.prompt_ids),
            "output_token_logprobs": triples(chosen for chosen, _ in run.steps or ()),
            "output_top_logprobs": [triples(top) for _, top in run.steps or ()],
            "input_top_logprobs": [None, *(triples(top) for _, top in run.odds or ())],
        }

    def chat(self, body):
        reply = self.chat_reply(run := self.run_chat(body))
        if body.get("return_prompt_token_ids"):
            reply["choices"][0]["prompt_token_ids"] = run.prompt_ids
        if body.get("return_meta_info"):
            reply["choices"][0]["meta_info"] = self.meta_info(run)
        return reply

    def generate(self, body):
        max_tokens, top = body["sampling_params"]["max_new_tokens"], body["top_logprobs_num"]
        if "input_embeds" not in body:
            prepared = self.prepare_ids(body["input_ids"], body.get("image_data", ()))
            run = self.run(*prepared, max_tokens, top, top if body["logprob_start_len"] == 0 else None)
        elif self.embeds:
            run = self.run_embeds(body["input_embeds"], max_tokens, top)
        else:
            raise Refusal("input_embeds needs --disable-radix-cache.")
        shown = {"prompt_token_ids": run.prompt_ids} if body["return_prompt_token_ids"] else {}
        return {"text": run.reply.text, "output_ids": run.reply.token_ids, "meta_info": self.meta_info(run), **shown}


KINDS = {"openai": OpenAi, "vllm": Vllm, "sglang": SGLang, "trtllm": Trtllm}


@dataclasses.dataclass
class _Run:
    prompt_ids: list
    reply: object
    steps: list | None
    odds: list | None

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


def _penalty(settings):
    return settings.get("repetition_penalty")


def _file(url):
    return parse_data_url(url, 2**30)


def _parts(content):
    if isinstance(content, str):
        return (content,)
    return tuple(part["text"] if part["type"] == "text" else _file(part["image_url"]["url"]) for part in content)
