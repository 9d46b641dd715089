"""A case's way through the stages before the language model, on a model in this process."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from llava_trt.diagnosis.recording import input_steps as steps
from llava_trt.diagnosis.recording.sides import Side, Step
from llava_trt.diagnosis.recording.traces import Record
from llava_trt.requests.cases import Case

# At each point, a record for each image, or one for the prompt.
Values = Mapping[str, Sequence[Record]]
PER_IMAGE = ("rgb", "pixel_values", "tower_output", "image_embeds")


def stored_features(side: Side, case: Case) -> list[Record] | None:
    """The reference's image embeddings, if it has answered about these pictures. An engine's cache is under test."""
    files, records = case.conversation().images, []
    for file in files if side.traces else ():
        inputs, model = (file, len(files) > 1), side.as_loaded
        record = side.recall("features", inputs)
        if not record and model and (cached := model.pipeline.features.get(file, model.pipeline.groups(files))):
            record = side.remember("features", inputs, {"values": cached.rows})
        if not record:
            return None
        records.append(record)
    return records or None


class Flow:
    """Each value is computed when it is first asked for, from the `known` ones where it can be."""

    def __init__(self, case: Case, side: Side, known: Values | None = None) -> None:
        self.case, self.side = case, side
        self._values = {point: list(records) for point, records in (known or {}).items()}
        self._has_own_images = self._values.keys().isdisjoint(PER_IMAGE)
        self._text_rows = "encoder_output" if "encoder_output" in self._values else "text_embeds"

    def __getitem__(self, point: str) -> list[Record]:
        if point not in self._values:
            self._values[point] = self._seen_before(point) or self._computed(point)
        return self._values[point]

    def at(self, points: Iterable[str]) -> dict[str, list[Record]]:
        return {point: self[point] for point in points}

    @property
    def prompt(self) -> Record:
        return self["input_ids"][0]

    @property
    def embeds(self) -> Record:
        return self["inputs_embeds"][0]

    @property
    def error(self) -> str | None:
        """What a stage raised on the way to the embeddings."""
        self.at(["inputs_embeds"])
        return next((record.error for records in self._values.values() for record in records if record.error), None)

    def _computed(self, point: str) -> list[Record]:
        step, calls = self._calls(point)
        return [self.side.run(step, *inputs) for inputs in calls]

    def _seen_before(self, point: str) -> list[Record] | None:
        skips_tower = point == "image_embeds" and self._has_own_images and "tower_output" not in self._values
        return stored_features(self.side, self.case) if skips_tower else None

    def _calls(self, point: str) -> tuple[Step, list[tuple[Any, ...]]]:
        """A point's step, and the inputs of each of its calls."""
        match point:
            case "rgb":
                return steps.decode, [(file,) for file in self.case.conversation().images]
            case "pixel_values":
                return steps.preprocess, [(image, len(self["rgb"]) > 1) for image in self["rgb"]]
            case "input_ids":
                return steps.tokenize, [(self.case, self["pixel_values"])]
            case "tower_output":
                return steps.encode, [(pixels,) for pixels in self["pixel_values"]]
            case "image_embeds":
                return steps.project, list(zip(self["tower_output"], self["pixel_values"], strict=True))
            case "text_embeds" | "encoder_output":
                return steps.embed, [(self.prompt,)]
            case "spliced":
                return steps.splice, [(self.prompt, self[self._text_rows][0], self["image_embeds"])]
            case "inputs_embeds":
                return steps.cast, [(self["spliced"][0],)]
        raise KeyError(point)
