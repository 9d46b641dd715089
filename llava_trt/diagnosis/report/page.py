"""The report: one HTML file with no script and no outside asset."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import jinja2

from llava_trt import __version__, wording
from llava_trt.diagnosis.gate import gate
from llava_trt.diagnosis.measurements import Finding, Measurements
from llava_trt.diagnosis.report import bugs, charts, literals, summary
from llava_trt.diagnosis.stages import TABLE
from llava_trt.diagnosis.verdict import Judged
from llava_trt.numerics.floor import FAULT_MULTIPLE, NOISE_MULTIPLE
from llava_trt.options import LoadOptions
from llava_trt.requests.cases import Case
from llava_trt.vision.decode import decode_image
from llava_trt.vision.pixels import ImageFile

SHOWN_FLIPS = 500
THUMBNAIL = (240, 240)


def render(
    found: Measurements, judged: Judged, fields: Mapping[str, Any], cases: Sequence[Case], options: LoadOptions
) -> str:
    by_index, thumbnails = {case.index: case for case in cases}, dict[str, str]()

    def pictures(case: Case) -> list[str]:
        files = case.conversation().images
        thumbnails.update({file.digest: _thumbnail(file, options) for file in files if file.digest not in thumbnails})
        return [thumbnails[file.digest] for file in files]

    widest_first = sorted(found.flips, key=lambda flip: -(flip.margin if flip.margin is not None else float("inf")))
    page = _template().render(
        found=found,
        judged=judged,
        said=summary.findings(found, judged),
        asked=summary.asked(found),
        steps=fields["next"],
        gaps=summary.gaps(fields),
        budget=gate(found),
        table=TABLE,
        checks=[*found.checks, *_other_evidence(found, judged)],
        layout=charts,
        charts=[chart for chart in map(charts.lay_out, found.curves) if chart],
        flips=[(flip, pictures(by_index[flip.index])) for flip in widest_first[:SHOWN_FLIPS]],
        pairings={(pairing.embeds, pairing.language): pairing for pairing in found.injection},
        multiples=(NOISE_MULTIPLE, FAULT_MULTIPLE),
        version=__version__,
    )
    return wording.printable(page)


def _other_evidence(found: Measurements, judged: Judged) -> Iterator[Finding]:
    """Rows for what differs though no check saw it, so that every cause is in the table."""
    for cause in judged.causes:
        rows = {one.name: one.evidence for one in cause.conditions}
        if cause.bug and not (rows or cause.checks):
            rows["the same bug in transformers"] = bugs.proof(found, cause.bug)
        for name, evidence in rows.items():
            yield Finding(stage=cause.stage, span=cause.stages, name=name, error=1, evidence=evidence)


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("llava_trt.diagnosis.report", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": wording.number, "counted": wording.count, "place": wording.place}
    environment.filters |= {"percent": wording.percent, "quoted": wording.quoted}
    environment.filters |= {"literals": literals.split, "legend": bugs.legend}
    environment.filters["points"] = lambda points: " ".join(f"{x},{y}" for x, y in points)
    return environment.get_template("report.html")


def _thumbnail(file: ImageFile, options: LoadOptions) -> str:
    image, buffer = decode_image(file, options.max_image_bytes, options.max_image_pixels), io.BytesIO()
    image.thumbnail(THUMBNAIL)
    image.save(buffer, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
