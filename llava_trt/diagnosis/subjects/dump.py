"""A folder of tensors that someone's own pipeline wrote. It shows what is in it, and can be given nothing."""

import os
from collections import Counter
from pathlib import Path
from types import MappingProxyType
from typing import Any

from llava_trt.diagnosis.reference.checkpoint import Reference
from llava_trt.diagnosis.subjects.dump_files import NAMES, Request, read_request, request_folders
from llava_trt.diagnosis.subjects.dump_tensors import OF_IMAGES, Tensors, stored_dtype
from llava_trt.diagnosis.subjects.protocol import Query, Subject
from llava_trt.engine.manifest import is_engine
from llava_trt.errors import UserError, validated
from llava_trt.options import LoadOptions
from llava_trt.requests.cases import Case, images_in_place, prompt_case
from llava_trt.storage import expanded
from llava_trt.wording import count, encodable, listed

_FINEST_FIRST = ("float32", "float16", "bfloat16")


class DumpSubject(Subject):
    options = frozenset({"dtype", "max_image_mib", "max_new_tokens"})
    label = "dumped tensors"
    takes = frozenset()
    hints = MappingProxyType({"shows logits or odds": "save logits too"})

    @classmethod
    def recognises(cls, name: str) -> bool:
        folder = expanded(name)
        if not os.path.isdir(folder) or is_engine(folder) or (folder / "config.json").exists():  # noqa: PTH112
            return False
        return bool(request_folders(folder))

    def __init__(self, name: str | os.PathLike[str], max_new_tokens: int | None = None, **options: Any) -> None:
        super().__init__(name)
        loading, self._most_tokens = validated(LoadOptions, options, "option"), max_new_tokens
        self._requests = [read_request(folder, loading.max_image_bytes) for folder in request_folders(expanded(name))]
        self._tensors: dict[Case, Tensors] = {}
        self.shows = frozenset(name for request in self._requests for name in request.files)
        self._allow_for_storage(loading.dtype)

    def _allow_for_storage(self, dtype: str | None) -> None:
        """Saving a tensor in 16 bits rounds it, whatever it was computed in."""
        coarsest = dict.fromkeys(NAMES, dtype or _FINEST_FIRST[0])
        for name, path in (file for request in self._requests for file in request.files.items()):
            coarsest[name] = max(coarsest[name], stored_dtype(name, path), key=_FINEST_FIRST.index)
            if dtype and name == "logits" and coarsest[name] != dtype:
                raise UserError(
                    f"{path} is saved in {coarsest[name]}, which rounds more than --dtype {dtype}. "
                    f"Save it in float32, or give --dtype {coarsest[name]}."
                )
        if not dtype and coarsest["logits"] == _FINEST_FIRST[0]:
            return  # Nothing says what it computes in.
        self.dtype = dtype or coarsest["logits"]
        self.vision_dtype = max(self.dtype, *map(coarsest.__getitem__, OF_IMAGES), key=_FINEST_FIRST.index)
        self.embeds_dtype = max(self.dtype, coarsest["inputs_embeds"], key=_FINEST_FIRST.index)

    def own_cases(self, reference: Reference) -> list[Case]:
        for request in self._requests:
            conversation = images_in_place(request.conversation, reference.profile.placeholder)
            index = encodable(Path(os.path.abspath(request.folder)).name)  # noqa: PTH100  (a link keeps its own name)
            tensors = Tensors(request, prompt_case(conversation, index), reference, self._most_tokens)
            self._tensors[prompt_case(conversation, index, tensors.reply_length)] = tensors
        return list(self._tensors)

    def shows_for(self, case: Case) -> frozenset[str]:
        return self.shows - _lacking(self._tensors[case].request)

    def show(self, point: str, query: Query) -> Any:
        return self._tensors[query.case].read(point)

    def reply(self, query: Query) -> dict[str, Any] | None:
        values = {name: self.show(name, query) for name in ("logits", "output_ids")}
        return {name: value for name, value in values.items() if value is not None} or None

    def notes(self) -> list[str]:
        cut = sum("logits" in request.files and "output_ids" not in request.files for request in self._requests)
        return [f"For {count(cut, 'request')} without output_ids, only the reply's first token was compared."] * bool(
            cut
        )

    def gaps(self) -> list[str]:
        lacking = Counter(
            name for request in self._requests for name in NAMES if name in self.shows & _lacking(request)
        )
        gaps = [f"{name} in {count(total, 'request')} without that file" for name, total in lacking.items()]
        if unread := sorted({encodable(file) for request in self._requests for file in request.unread}):
            gaps.append(f"{listed(unread, 4)}, as a dump has no such file")
        return gaps


def _lacking(request: Request) -> set[str]:
    return set(NAMES) - set(request.files) - set(() if request.conversation.images else OF_IMAGES)
