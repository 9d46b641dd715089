"""trtllm-serve, in the tests' own process."""

import argparse
import base64
import io
import json
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import torch
import yaml

from tests.stand_ins.json_server import Refusal, json_server
from tests.stand_ins.trtllm_library import release_of
from tests.stand_ins.trtllm_library.chat import IMAGE, load_image, render
from tests.stand_ins.trtllm_library.engine import load_config
from tests.stand_ins.trtllm_library.llm import LLM
from tests.stand_ins.trtllm_library.protocol import SINCE, ChatCompletionRequest, CompletionRequest

_MARK = "<|prompt_embeds|>"


@contextmanager
def trtllm_serve(folder, *flags, version="1.4.0", env=None, fault=None):
    """Yield the URL of `trtllm-serve FOLDER FLAGS`. A flag that the release lacks raises SystemExit."""
    release = release_of(version)
    parser = argparse.ArgumentParser("trtllm-serve", allow_abbrev=False)
    parser.set_defaults(allow_request_chat_template=True, enable_prompt_embeds=False, served_model_name=None)
    parser.add_argument("--backend", choices=["pytorch"])
    parser.add_argument("--extra_llm_api_options", *["--config"] * (release >= (1, 3)), type=Path)
    parser.add_argument("--chat_template", type=Path)
    parser.add_argument("--trust_remote_code", action="store_true")
    for name in (limits := ("max_batch_size", "max_num_tokens", "max_seq_len")):
        parser.add_argument(f"--{name}", type=int)
    if release >= (1, 3):
        parser.add_argument("--allow_request_chat_template", action="store_true", default=False)
        parser.add_argument("--served_model_name")
    if release >= (1, 4):
        parser.add_argument("--enable_prompt_embeds", action="store_true")
    options = parser.parse_args(map(str, flags))
    settings = {name: getattr(options, name) for name in limits if getattr(options, name)}
    settings |= yaml.safe_load(options.extra_llm_api_options.read_text()) if options.extra_llm_api_options else {}
    environment = {"TLLM_WORKER_USE_SINGLE_PROCESS": "1", "STAND_IN_FAULT": fault} | (env or {})
    released = type("LLM", (LLM,), {"_release": release, "_environment": environment})
    with released(folder, **settings) as llm, json_server(_Server(llm, version, options).handle) as url:
        yield url


def _tensor(text):
    return torch.load(io.BytesIO(base64.b64decode(text, validate=True)), weights_only=True)


class _Server:
    def __init__(self, llm, version, options):
        import transformers

        self._llm, self._release, self._options, self._config = llm, llm._release, options, load_config(llm.args)
        self._name = options.served_model_name or Path(llm.args.model).name
        own = transformers.AutoProcessor.from_pretrained(llm.args.model).chat_template
        self._template = options.chat_template.read_text() if options.chat_template else own
        # 1.2 sizes the bias by the tokenizer without its added tokens, which often does not fit the model.
        sized = llm.tokenizer.tokenizer if self._release < (1, 3) else self._config.get_text_config()
        self._vocab_size = sized.vocab_size
        card = {"id": self._name, "object": "model", "created": int(time.time()), "owned_by": "tensorrt_llm"}
        self._gets = {
            "/health": b"",
            "/version": {"version": version},
            "/v1/models": {"object": "list", "data": [card]},
        }
        self._posts = {"/v1/chat/completions": self._chat, "/v1/completions": self._complete}
        if self._release >= (1, 4) and llm._environment.get("TRTLLM_ENABLE_RENDER_ENDPOINTS") == "1":
            self._posts["/v1/chat/completions/render"] = self._render

    def handle(self, path, body):
        if path not in self._gets | self._posts:
            raise Refusal({"detail": "Not Found"}, 404)
        if (body is None) != (path in self._gets):
            raise Refusal({"detail": "Method Not Allowed"}, 405)
        if body is None:
            return self._gets[path]
        try:
            if early := [name for name in body if self._release < SINCE.get(name, ())]:
                raise ValueError(f"{{'type': 'extra_forbidden', 'loc': ('body', '{early[0]}')}}")
            return self._posts[path](body)
        except Exception as error:  # Whatever goes wrong is the client's fault.
            reply = {"object": "error", "message": str(error), "type": "BadRequestError", "param": None, "code": 400}
            raise Refusal(reply) from error

    def _rows(self, text):
        if not self._options.enable_prompt_embeds:
            raise ValueError("prompt_embeds requires the server to be started with --enable_prompt_embeds.")
        if len(text) * 3 // 4 > int(self._llm._environment.get("TRTLLM_PROMPT_EMBEDS_MAX_BYTES", 256 << 20)):
            raise ValueError("prompt_embeds payloads exceed the request limit (TRTLLM_PROMPT_EMBEDS_MAX_BYTES).")
        rows, width = _tensor(text), self._config.get_text_config().hidden_size
        if rows.ndim == 2 and rows.shape[1] != width:
            raise ValueError(f"prompt_embeds[0] has hidden size {rows.shape[1]}; the model expects {width}.")
        return rows

    def _part(self, part, found):
        """Its text, or IMAGE. What it carries goes into `found`."""
        kind = part["type"]
        if kind == "text":
            return part["text"]
        if kind == "image_url":
            image = load_image(part[kind]["url"], "pt" if self._release < (1, 4) else "pil")
            found.setdefault("multi_modal_data", {"image": []})["image"].append(image)
        elif kind == "image_embeds" and self._release >= (1, 3):
            item, grid = _tensor(part[kind]["data"]), part[kind].get("image_grid_thw")
            if grid and self._release >= (1, 4):  # 1.3 ignores it.
                item = {"mm_embeddings": item, "image_grid_thw": grid}
            found.setdefault("multi_modal_embeddings", {"image": []})["image"].append(item)
        elif kind == "prompt_embeds" and self._release >= (1, 4):
            found.setdefault(kind, []).append(self._rows(part[kind]["data"]))
            return _MARK
        else:
            raise NotImplementedError(f"Unknown part type: {kind}")
        return IMAGE

    def _prompt(self, request):
        if request.chat_template is not None and not self._options.allow_request_chat_template:
            raise ValueError(
                "chat_template cannot be supplied per request unless request-level chat templates are enabled at "
                "server startup."
            )
        found, messages, tokenizer = {}, [], self._llm.tokenizer
        for message in request.messages:
            content = message.get("content") or []
            parts = [content] if isinstance(content, str) else [self._part(part, found) for part in content]
            messages.append((message["role"], parts))
        if len(found) > 1:
            raise ValueError(f"Passing {' and '.join(found)} at the same time is not supported.")
        if request.mm_processor_kwargs:
            found["mm_processor_kwargs"] = request.mm_processor_kwargs
        if request.prompt_token_ids is not None:
            if "prompt_embeds" in found:
                raise ValueError("prompt_embeds parts cannot be combined with prompt_token_ids.")
            return {"prompt_token_ids": request.prompt_token_ids, **found}
        text = render(
            *(self._release, self._config.model_type, tokenizer, request.chat_template or self._template, messages),
            add_generation_prompt=request.add_generation_prompt,
            **request.chat_template_kwargs or {},
        )
        if not (rows := found.get("prompt_embeds")):
            return {"prompt": text, **found}
        first, *rest = text.split(_MARK)
        if len(rest) != len(rows) or len({some.dtype for some in rows}) > 1:
            raise ValueError("The chat template dropped or repeated a prompt_embeds part, or their dtypes differ.")
        token_ids = tokenizer.encode(first, add_special_tokens=request.add_special_tokens)
        for some, after in zip(rows, rest, strict=True):
            token_ids += [None] * len(some) + tokenizer.encode(after, add_special_tokens=False)
        mask, token_ids = [token is None for token in token_ids], [token or 0 for token in token_ids]
        return {"prompt_token_ids": token_ids, "prompt_embeds": torch.cat(rows), "prompt_embeds_mask": mask}

    def _render(self, body):
        request = ChatCompletionRequest(**body)
        prompt = self._prompt(request)
        if prompt.keys() - {"prompt", "prompt_token_ids"}:
            raise ValueError("Multimodal requests and prompt_embeds are not supported by the render endpoints.")
        token_ids = self._llm.preprocess(prompt, request.sampling_params(self._vocab_size)).prompt_token_ids
        return {"schema_version": 1, "kind": "chat", "token_ids": token_ids, "model": request.model, "request": body}

    def _chat(self, body):
        request = ChatCompletionRequest(**body)
        if request.top_logprobs is not None and not request.logprobs:
            raise ValueError("logprobs must be true when using top_logprobs")
        count = (request.top_logprobs or 1) if request.logprobs else None
        params = request.sampling_params(self._vocab_size, max_tokens=request.max_completion_tokens, logprobs=count)
        result = self._llm.generate_async(self._prompt(request), params, cache_salt=request.cache_salt).result()
        output, logprobs = result.outputs[0], None
        if request.logprobs:
            logprobs = {"content": []}
            for token, top in self._scored(output):
                entries = [self._entry(other, top) for other in top] if request.top_logprobs and token in top else None
                logprobs["content"].append(self._entry(token, top) | {"top_logprobs": entries})
        message = {"role": "assistant", "content": output.text, "reasoning_content": None, "tool_calls": []}
        choice = {"delta" if request.stream else "message": message, "logprobs": logprobs}
        return self._reply(request, "chat.completion" + ".chunk" * bool(request.stream), [result], [choice])

    def _complete(self, body):
        request = CompletionRequest(**body)
        if request.logprobs and self._release < (1, 3):
            raise ValueError("logprobs is not supported")
        prompt, embeds = request.prompt, request.prompt_embeds or []
        prompts = [{"prompt_embeds": self._rows(text)} for text in ([embeds] if isinstance(embeds, str) else embeds)]
        if prompt is not None:  # Beside embeddings it is a further prompt, even if empty.
            prompts += [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt
        if not prompts:
            raise ValueError("A prompt is required.")
        more = request.model_dump(include={"max_tokens", "logprobs", "detokenize", "return_context_logits"})
        results, choices = self._llm.generate(prompts, request.sampling_params(self._vocab_size, **more)), []
        for result in results:
            output, logprobs, decode = result.outputs[0], None, self._llm.tokenizer.decode
            if request.logprobs:  # Keyed by text, so tokens that decode alike overwrite each other.
                pairs = self._scored(output)
                logprobs = {
                    "tokens": [decode(token) for token, _ in pairs],
                    "token_logprobs": [self._entry(token, top)["logprob"] for token, top in pairs],
                    "top_logprobs": [
                        {decode(one): self._entry(one, top)["logprob"] for one in top} for _, top in pairs
                    ],
                }
            choice = {"text": output.text, "token_ids": None if request.detokenize else output.token_ids}
            # Whether asked for or not: that the real reply can hold the logits was not seen.
            choices.append(choice | {"logprobs": logprobs, "context_logits": None})
        return self._reply(request, "text_completion", results, choices)

    @staticmethod
    def _scored(output):
        assert len(output.token_ids) == len(output.logprobs), "token_ids and logprobs have different lengths"
        return list(zip(output.token_ids, output.logprobs, strict=True))

    def _entry(self, token, top):
        """It has no id, and its bytes are those of the decoded text."""
        text, logprob = self._llm.tokenizer.decode(token), top[token].logprob if token in top else -9999.0
        return {"token": text, "logprob": max(logprob, -9999.0), "bytes": list(text.encode())}

    def _reply(self, request, kind, results, choices):
        """A stream comes as one chunk."""
        outputs = [result.outputs[0] for result in results]
        for index, (choice, output) in enumerate(zip(choices, outputs, strict=True)):
            choice |= {"index": index, "finish_reason": output.finish_reason, "stop_reason": output.stop_reason}
        read, written = sum(len(result.prompt_token_ids) for result in results), sum(one.length for one in outputs)
        usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        reply = {"id": uuid.uuid4().hex, "object": kind, "created": int(time.time()), "model": self._name}
        if not request.stream:
            return reply | {"choices": choices, "usage": usage, "prompt_token_ids": None}
        chunks = [reply | {"choices": choices, "usage": None}]
        if request.stream_options and request.stream_options.get("include_usage", True):
            chunks.append(reply | {"choices": [], "usage": usage})
        return "".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"]).encode()
