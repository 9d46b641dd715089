"""A stand-in for trtllm-serve."""

from tests.stand_ins.json_server import Refusal
from tests.stand_ins.servers.openai import OpenAi


class Trtllm(OpenAi):
    owner = "tensorrt_llm"

    def __init__(self, model, completions_logprobs=True, **options):
        """Older releases refuse log-probabilities on /v1/completions, and the oldest have no `top_logprobs` at all."""
        super().__init__(model, continues=False, **options)
        self.completions_logprobs = completions_logprobs

    def routes(self):
        return super().routes() | {"/v1/completions": self.completions}

    def check_fields(self, body, *known):
        if "model" not in body:
            raise Refusal("Field required: model")
        super().check_fields(body, "repetition_penalty", *known)

    def run(self, prompt, embeds, max_tokens, top, prompt_top=None, mid_text=True, penalty=None):
        """It does not read generation_config.json unless it is told to."""
        return super().run(prompt, embeds, max_tokens, top, prompt_top, mid_text, penalty or 1.0)

    def token_bytes(self, token):
        """Each token is decoded alone, which loses part of a character, and SentencePiece's leading space."""
        return self.model.tokenizer.decode([token], skip_special_tokens=False).encode()

    def completions(self, body):
        self.check_fields(body, "prompt")
        if body.get("logprobs") and not self.completions_logprobs:
            raise Refusal("logprobs is not supported")
        prepared = self.prepare_ids(body["prompt"])
        run = self.run(*prepared, body["max_tokens"], body.get("logprobs"), penalty=body.get("repetition_penalty"))
        return self.text_reply(run, self.spelling)
