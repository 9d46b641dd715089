"""Everything that a diagnosis measures. It is saved as it is, and judged afterwards without any model."""

from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from llava_trt.diagnosis.stages import Span, Stage
from llava_trt.numerics.floor import Judgement, NoiseFloor
from llava_trt.requests.questions import Index

# Each version only adds fields, with defaults under which the earlier ones keep their meaning.
FORMAT_VERSION = 3

SideName = Literal["reference", "engine"]
Family = Literal["picture", "conversation", "length", "state", "reply", "your data"]
# The names of the checks that other code looks for.
REFERENCE_CONTROL = "reference against itself"
PLAIN_CONTROL = "reference against plain generate"
SUBJECT_CONTROL = "engine against itself"
GENERATION_SETTINGS = "generation settings"
CHOSEN_TOKENS = "chosen tokens"
# The details of a condition that agrees.
AGAINST_ODDS = "its reply was held against the reference's odds"
AGAINST_PROMPT = "only its prompt was held against the reference's"
AGAINST_ITSELF = "its reply was held only against what the engine itself gives"


class Saved(BaseModel):
    model_config = ConfigDict(extra="forbid", ser_json_inf_nan="strings", defer_build=True)


class Finding(Saved):
    stage: Stage | None
    """For a span, its likeliest. None for a control, or a comparison from end to end."""
    span: Span = ()
    """The stages that this check cannot tell apart, if there are several."""
    name: str
    error: float
    """A distance or, for an exact comparison, a count."""
    floor: NoiseFloor | None = None
    """None for an exact comparison."""
    evidence: str
    worst_row: tuple[float, NoiseFloor] | None = None
    multiples: list[float] = Field(default_factory=list)
    """If several requests are weighed together, each one's error as a multiple of its rounding."""
    decisive: bool = True
    """False for what explains a fault that other checks have found, and is no fault by itself."""
    files: Literal["plain", "unusual"] | None = None
    """For pictures of our own. A fault in reading an unusual file does not account for one on plain files."""
    fix: str | None = None
    figures: dict[str, float] = Field(default_factory=dict)

    @property
    def stages(self) -> Span:
        return self.span or ((self.stage,) if self.stage else ())

    @property
    def unsettled(self) -> bool:
        return self.decisive and self.judgement != "noise"

    @property
    def is_fault(self) -> bool:
        return bool(self.stage) and self.decisive and self.judgement == "fault"

    @property
    def judgement(self) -> Judgement:
        if self.floor is None:
            return "fault" if self.error else "noise"
        return self.floor.judge_multiples(self.multiples or [self.floor.multiple(self.error)], self.worst_row)


def blames(checks: Iterable[Finding], *stages: Stage) -> bool:
    """Whether one of the checks found a fault in a span that holds one of the stages."""
    return any(check.is_fault and not set(stages).isdisjoint(check.stages) for check in checks)


class Curve(Saved):
    title: str
    x_label: str
    y_label: str
    series: dict[str, list[tuple[int, float]]]
    floor: list[tuple[int, float]]


class Pairing(Saved):
    embeds: SideName
    language: SideName
    rows: int
    flips: int
    kl: float | None = None
    top1_agreement: float | None = None


class Said(Saved):
    text: str
    choice: str | None
    error: str | None = None
    probabilities: dict[str, float] = Field(default_factory=dict)


class Fork(Saved):
    """The token that one side chose where two replies part."""

    token: str | None
    """None if a server does not say."""
    reference: float | None
    """The reference's probability for it. None if it is not among that side's likeliest."""
    engine: float | None


class Parting(Saved):
    step: int
    """How many tokens the replies share."""
    same_text: int
    """How many characters those make."""
    reference: Fork
    engine: Fork


class Divergence(Saved):
    """The KL from the reference's odds to the engine's, from end to end."""

    mean: float
    """Of the prompts with pictures or of those without, whichever is higher."""
    rows: int
    tokens: int
    with_images: int | None = None
    """Of `rows`."""
    missing: int = 0
    """Rows that were chosen, and for which a side gave no logits."""
    listed: float | None = None
    """If only the likeliest tokens were seen, their share of the reference's odds. `mean` is then a lower bound."""


class Evidence(Saved):
    """What the comparison of the replies rests on."""

    requests: int
    tokens: int
    false_alarm_rate: float = 0.01
    """The aim for a whole run. One test's is 1 in 625, and a run makes about six."""
    sensitivity: float | None
    """The least mean KL beyond rounding that would have been seen."""
    has_odds: bool


class Flip(Saved):
    index: Index
    question: str
    options: dict[str, str]
    answer: str | None
    reference: Said
    engine: Said
    margin: float | None
    """The reference's lead where the tokens part. None if they do not, or a side gave no reply."""
    lead: float | None = None
    """The engine's own lead there, or the least that it can be. None if the engine shows no odds."""
    unlisted: bool = False
    """The engine's token is not among the reference's likeliest, so the margin is only the least that it can be."""
    parting: Parting | None = None


class Swap(Saved):
    """What a swap was tried on, and what it broke. What it restored is in `Measurements.restored`."""

    flips: int
    agreeing: int
    broken: list[Index]
    caveat: str = ""


class Reproduction(Saved):
    """Of the prompts that the search did not use."""

    rows: int
    """Those on which the changed reference gives the engine's answer."""
    of: int
    within_rounding: int
    """Those on which it also matches every number that the engine shows."""


class Bug(Saved):
    name: str
    stages: Span
    description: str
    """Follows "The engine"."""
    fix: str
    reproduces: Reproduction
    probes: int
    """How many unused prompts of our own are reproduced, up to rounding."""
    rivals: dict[str, str]
    """Other kinds of bug that reproduce the engine as well, by name. With any, none is claimed."""
    also: list[str]
    """Other values of this kind that do."""
    flips: list[Index]
    restored: list[Index] | None = None
    """Of the flips that the bugs reproduce, those that come back when this one alone is mended."""
    tokens: list[list[tuple[list[str], list[str], bool]]]
    """For each place, runs of transformers' tokens and the engine's, and whether they differ."""
    crops: list[str]
    """Transformers' pixels and the engine's, as base64 PNG."""
    conditions: list[str] = Field(default_factory=list)
    """Those whose failing request it explains."""
    faint: bool = False
    """It is smaller than rounding. `reproduces.rows` then counts the prompts whose odds it brings closer."""


class Accepted(Saved):
    """The engine against a reference that has taken on the bugs of --ignore."""

    names: list[str]
    differing: list[Index]
    """The rows whose answer still differs."""
    deviating: list[Index]
    """The rows of which something is still beyond rounding."""


class SearchResult(Saved):
    bugs: list[Bug]
    whole: bool
    """Together, the bugs reproduce the engine up to rounding."""
    ruled_out: list[str]
    near: list[str] = Field(default_factory=list)
    """A sentence on each change that came close."""
    accepted: Accepted | None = None
    out_of_time: bool
    cut_short: bool = False
    """A bug was taken before every rival had been tried."""
    requests: int
    seconds: float


class Trigger(Saved):
    """A shrunk request that fails. The rest are names of files in the report's folder."""

    description: str
    request: str | None = None
    neighbour: str | None = None
    script: str | None = None


class Tried(Saved):
    """What came of one condition."""

    name: str
    family: Family
    status: Literal["agrees", "differs", "refused", "not tried"]
    detail: str = ""
    """The evidence, what it was held against, the engine's message, or why it was not tried."""
    span: Span = ()
    """The likeliest stage first."""
    settled: bool = True
    """False if it differs by too little, or too seldom, to rule out rounding."""
    general: bool = False
    """It needs nothing unusual, so it shows the same fault as the user's data."""
    fix: str = ""
    trigger: Trigger | None = None
    rows: list[Index] = Field(default_factory=list)
    """The user's answers that it changes."""

    @property
    def evidence(self) -> str:
        return f"With {self.name}, {self.detail}."


class Deviant(Saved):
    index: Index
    question: str
    evidence: str
    """A sentence on how far its reply lies from the reference's odds."""


class Logged(Saved):
    """What came of replaying a log's replies."""

    replies: int
    sampled: int
    worst: list[Deviant]
    """Those that deviate most, the worst first."""
    in_common: list[str]
    """A sentence on each thing that sets the deviating requests apart."""


class Repeat(Saved):
    """What --recheck needs."""

    keywords: dict[str, Any]
    rows: list[tuple[Index, str]]
    """Those to ask again, each with its digest."""
    engine: str | None
    flags: list[str]
    """The names of those that made that checkpoint into an engine, and of a scorer. They must be given again."""
    conditions: list[str] = Field(default_factory=list)


class Earlier(Saved):
    """A cause in the report that is being rechecked."""

    stage: Stage
    stages: Span
    bug: str | None


class Measurements(Saved):
    format_version: int = FORMAT_VERSION
    model: str
    engine: str
    reference: str
    """Empty if the engine was only held against itself."""
    reference_kind: str = "transformers in float32"
    against_engine: bool = False
    """The reference is another engine or a recording, so a difference need not be a mistake."""
    environment: dict[str, dict[str, str]] = Field(default_factory=dict)
    reference_settings: str = ""
    """In sentences."""
    floor: str = ""
    shown: list[str] = Field(default_factory=list)
    """The values that the subject showed."""
    rows: int = 0
    own_data: bool = False
    """The user gave no data, so the rows are ours."""
    questions: int = 0
    """In a benchmark. Each has a row for each order of its options."""
    answered: bool = True
    """False for a subject that shows no replies, so that no answer could be compared."""
    uncompared: int = 0
    """Rows beside `rows`, which one side failed on or shows no answer to."""
    left_out: int = 0
    """Requests in the data that neither side could be asked."""
    needs_pictures: bool = False
    """The data had pictures, or a vision engine is under test, and yet no row with a picture was compared."""
    lapsed: bool = False
    """Some requests failed that the engine did not refuse, as when it was down."""
    interrupted: bool = False
    repeat: Repeat | None = None
    earlier: list[Earlier] | None = None
    """None unless this is a recheck."""
    allow_flips: float | None = None
    allow_kl: float | None = None
    divergence: Divergence | None = None
    """Measured only for `allow_kl`."""
    logit_noise: float = 0.0
    flips: list[Flip] = Field(default_factory=list)
    floor_flips: tuple[int, int] | None = None
    """Only in files of versions 1 and 2: the closest calls that rounding changed in transformers, and of how many."""
    evidence: Evidence | None = None
    accuracy: dict[str, Any] | None = None
    degenerate: list[Index] = Field(default_factory=list)
    followed: list[Index] = Field(default_factory=list)
    """The rows that were followed stage by stage."""
    checks: list[Finding] = Field(default_factory=list)
    curves: list[Curve] = Field(default_factory=list)
    injection: list[Pairing] = Field(default_factory=list)
    restored: dict[str, list[Index]] = Field(default_factory=dict)
    """By swapped stage, and under "all" for every cause at once."""
    swaps: dict[str, Swap] = Field(default_factory=dict)
    """Under the same keys."""
    reproduced: dict[str, list[Index]] = Field(default_factory=dict)
    """By stage: flips that no swap restored, and that transformers makes too when given that stage's output."""
    search: SearchResult | None = None
    logged: Logged | None = None
    conditions: list[Tried] = Field(default_factory=list)
    explored: int = 0
    """How many requests of our own were sent for those."""
    advice: dict[Stage, str] = Field(default_factory=dict)
    """In the subject's own terms."""
    reasons: dict[Stage, str] = Field(default_factory=dict)
    """Why a stage differs, where that is known without a search."""
    notes: list[str] = Field(default_factory=list)
    """How the comparison was adapted to the subject."""
    absent: list[Stage] = Field(default_factory=list)
    """The stages that this model does not have, and scoring if the input has no options."""
    unvouched: list[Stage] = Field(default_factory=list)
    """Stages of which a part could not be judged, so that their other checks are no pass."""
    not_checked: list[str] = Field(default_factory=list)
    unmeasured: list[str] = Field(default_factory=list)
    """The gaps in `not_checked` that rule out a pass."""

    def add(self, stage: Stage | None, name: str, evidence: str, **fields: Any) -> Finding:
        self.checks.append(check := Finding(stage=stage, name=name, evidence=evidence, **fields))
        return check

    @property
    def rival(self) -> str:
        """What a report calls the reference."""
        return "the reference" if self.against_engine else "transformers"

    @property
    def rivals(self) -> str:
        """The possessive."""
        return "the reference's" if self.against_engine else "transformers'"

    def worded(self, own_words: str) -> str:
        """For our fixed phrases, which speak of transformers."""
        return own_words.replace("transformers'", self.rivals).replace("transformers", self.rival)

    @property
    def faults(self) -> list[Finding]:
        return [check for check in self.checks if check.is_fault]

    def blames(self, *stages: Stage) -> bool:
        return blames(self.checks, *stages)

    def skip(self, what: str, essential: bool = False) -> None:
        if what not in self.not_checked:
            self.not_checked.append(what)
            self.unmeasured += [what] * essential

    def forget_files(self) -> None:
        """For a run that writes no trigger's files."""
        for one in self.conditions:
            one.trigger = one.trigger and Trigger(description=one.trigger.description)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
