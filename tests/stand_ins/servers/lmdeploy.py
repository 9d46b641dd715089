"""A stand-in for the chat route of LMDeploy 0.18."""

import dataclasses

from tests.stand_ins.json_server import Refusal
from tests.stand_ins.servers.openai import OpenAi


class LmDeploy(OpenAi):
    owner = "lmdeploy"
    strict = False

    def __init__(self, model, logprobs_mode=True, **options):
        super().__init__(model, **options)
        self.logprobs_mode = logprobs_mode

    def chat(self, body):
        if (body.get("logprobs") or body.get("top_logprobs")) and not self.logprobs_mode:
            raise Refusal("Logprobs requested but not enabled logprobs_mode in engine configuration")
        if body.get("top_logprobs") and not body.get("logprobs"):
            raise Refusal("Invalid logprobs/top_logprobs requested.")
        return super().chat(body)

    def conversation(self, body):
        """It has no field for this, and continues any final turn of the assistant's."""
        return super().conversation(body | {"continue_final_message": body["messages"][-1]["role"] == "assistant"})

    def token_bytes(self, token):
        """The vocabulary's own piece, such as ĠA or <0x0A>."""
        return self.model.tokenizer.id_to_token(token).encode()

    def chat_logprobs(self, run):
        """The end token has no entry, and the chosen token is not among its own rivals."""
        steps = [
            (chosen, [rival for rival in top if rival[0] != chosen[0]])
            for chosen, top in run.steps or ()
            if chosen[0] not in self.vocabulary.end_tokens
        ]
        return super().chat_logprobs(dataclasses.replace(run, steps=steps))
