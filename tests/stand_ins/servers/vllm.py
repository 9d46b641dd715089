"""A stand-in for vLLM 0.32."""

import base64
import io

from tests.stand_ins.json_server import Refusal
from tests.stand_ins.servers.openai import OpenAi


class Vllm(OpenAi):
    owner = "vllm"
    strict = False

    def __init__(self, model, embeds=True, images_with_ids=True, **options):
        """`embeds` stands for --enable-prompt-embeds, and `images_with_ids` for --enable-scale-out."""
        super().__init__(model, **options)
        self.embeds, self.images_with_ids = embeds, images_with_ids

    def routes(self):
        return super().routes() | {
            "/v1/completions": self.completions,
            "/version": lambda _: {"version": "0.9.1"},
            "/detokenize": lambda body: {"prompt": "".join(map(self.spelling, body["tokens"]))},
            "/v1/chat/completions/render": self.render,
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
            if not prompt:  # As with a tokenizer that adds no BOS.
                raise Refusal("The decoder prompt cannot be empty")
            ids = self.model.tokenizer.encode(prompt).ids if isinstance(prompt, str) else prompt
            runs.append(
                self.run(*self.prepare_ids(ids), max_tokens, top, prompt_top, penalty=body.get("repetition_penalty"))
            )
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

    def check_scale_out(self):
        if not self.images_with_ids:
            message = "Scale-out endpoints are disabled. Restart vllm serve with --enable-scale-out to enable them."
            raise Refusal(message, 403)

    def render(self, body):
        self.check_scale_out()
        penalty = self.pipeline.sampling.repetition_penalty
        return {"sampling_params": {"repetition_penalty": penalty, "max_tokens": body["max_tokens"]}}

    def generate(self, body):
        """Unlike chat and completions, this route takes no default penalty from generation_config.json."""
        self.check_scale_out()
        sampling = body["sampling_params"]
        prepared = self.prepare_ids(body["token_ids"], [part["url"] for part in body.get("content_parts", ())])
        tops = sampling.get("logprobs"), sampling.get("prompt_logprobs")
        run = self.run(*prepared, sampling["max_tokens"], *tops, penalty=sampling.get("repetition_penalty", 1.0))
        return self.with_fields(run.with_choice(text=run.reply.text, logprobs=self.chat_logprobs(run)), run, body)
