"""A stand-in for the Python server of SGLang 0.5.23 and 1.0.1."""

from llava_trt.prompt.conversation import Prompt
from tests.stand_ins.json_server import Refusal
from tests.stand_ins.servers.openai import OpenAi, image_file

LLAVA, QWEN = "LlavaForConditionalGeneration", "Qwen2VLForConditionalGeneration"


class SGLang(OpenAi):
    owner = "sglang"
    strict = False

    def __init__(self, model, architecture=LLAVA, radix_cache=False, **options):
        """LLaVA's placeholders are expanded after the ids are recorded, and those of Qwen and most others before."""
        super().__init__(model, **options)
        self.architecture, self.radix_cache, self.crash = architecture, radix_cache, None

    def routes(self):
        settings = self.model.settings
        about = {"dtype": settings.dtype, "quantization": settings.weights, "disable_radix_cache": not self.radix_cache}
        return super().routes() | {
            "/generate": self.generate,
            "/server_info": lambda _: about,
            "/model_info": lambda _: {"architectures": [self.architecture], "has_image_understanding": True},
        }

    def handle(self, path, body):
        if self.crash:
            raise Refusal(f"The stand-in has shut down: {self.crash}.", 410)
        return super().handle(path, body)

    def shut_down(self, reason):
        """An exception in the scheduler ends every process of the server."""
        self.crash = reason
        raise Refusal(f"The stand-in has shut down: {reason}.", 410)

    def prepare_chat(self, conversation):
        prompt, embeds = super().prepare_chat(conversation)
        if self.architecture != LLAVA:
            return prompt, embeds
        return self.prepare_llava(self.recorded(prompt), conversation.images)

    def prepare_llava(self, ids, files):
        """Only the first image is read. With no placeholder, it takes the place of the first token."""
        if not files:
            return self.prepare_ids(ids)
        rows = self.markup(files[0])
        at = ids.index(rows[0]) if rows[0] in ids else 0
        prompt = Prompt((*ids[:at], *rows, *ids[at + 1 :]), ((at, at + len(rows)),))
        return self.prepare_prompt(prompt, files[:1])

    def recorded(self, prompt):
        """The ids as the tokenizer's process has them."""
        later_rows = {at for start, stop in prompt.image_spans for at in range(start + 1, stop)}
        late = self.architecture == LLAVA
        return [token for at, token in enumerate(prompt.token_ids) if not (late and at in later_rows)]

    def meta_info(self, run, start=-1):
        def triples(pairs):
            return [[value, token, self.spelling(token)] for token, value in pairs]

        about = {
            "finish_reason": {"type": run.reply.finish_reason},
            "prompt_tokens": len(run.prompt_ids),
            "output_token_logprobs": triples(chosen for chosen, _ in run.steps or ()),
            "output_top_logprobs": [triples(top) for _, top in run.steps or ()],
        }
        if start >= 0:
            # An image's rows hold a hash, which is shown as 0.
            rows = {at for span in run.prompt.image_spans for at in range(*span)}
            odds, shown = (run.odds or [])[start:], [0 if at in rows else id for at, id in enumerate(run.prompt_ids)]
            values = [None, *(value for (_, value), _ in odds)]
            about["input_token_logprobs"] = triples(zip(shown[start:], values, strict=False))
            about["input_top_logprobs"] = [None, *(triples(top) for _, top in odds)]
        return about

    def chat(self, body):
        reply = self.chat_reply(run := self.run_chat(body))
        if body.get("return_prompt_token_ids"):
            reply["choices"][0]["prompt_token_ids"] = self.recorded(run.prompt)
        if body.get("return_meta_info"):
            reply["choices"][0]["meta_info"] = self.meta_info(run)
        return reply

    def generate(self, body):
        """Unlike chat, this route takes no default penalty from generation_config.json."""
        sampling, start = body["sampling_params"], body.get("logprob_start_len", -1)
        if any(int(token) >= self.vocabulary.size for token in sampling.get("logit_bias", ())):
            raise Refusal(f"logit_bias must has keys in [0, {self.vocabulary.size - 1}].")
        ids = self.ids_for_embeds(body["input_embeds"]) if "input_embeds" in body else body["input_ids"]
        if max(ids) >= self.vocabulary.size:
            self.shut_down("an id lies outside the embedding table")
        urls = body.get("image_data", ())
        late = self.architecture == LLAVA
        prompt, embeds = self.prepare_llava(ids, list(map(image_file, urls))) if late else self.prepare_ids(ids, urls)
        if start > len(prompt.token_ids):
            raise Refusal("logprob_start_len is higher than the number of input tokens.")
        top, penalty = body.get("top_logprobs_num"), sampling.get("repetition_penalty", 1.0)
        run = self.run(prompt, embeds, sampling["max_new_tokens"], top, start >= 0 and (top or 1), penalty=penalty)
        reply = {"text": run.reply.text, "output_ids": run.reply.token_ids, "meta_info": self.meta_info(run, start)}
        return reply | ({"prompt_token_ids": self.recorded(prompt)} if body.get("return_prompt_token_ids") else {})

    def ids_for_embeds(self, rows):
        """Qwen2-VL, Gemma 3 and InternVL take the rows, and run on the filler ids all the same."""
        if self.radix_cache:
            raise Refusal("input_embeds is provided while disable_radix_cache is False.")
        if self.architecture == LLAVA:
            self.shut_down("forward() got an unexpected keyword argument 'input_embeds'")
        return [1] * len(rows)
