"""The result as JUnit XML. A test fails exactly when the command does."""

import re
from typing import TYPE_CHECKING, Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

if TYPE_CHECKING:
    from llava_trt.diagnosis.gate import Gate

_NOT_XML = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_BY_RESULT = {True: None, False: "failure", None: "error"}
_BY_VERDICT = {"drift": "failure", "inconclusive": "error"}

# Its name, how it did not pass, and why.
Test = tuple[str, str | None, str]


def junit(fields: dict[str, Any], budget: "Gate | None") -> str:
    """With a budget, a test for each limit. Without, one for the verdict and one for each stage. Gaps are skipped."""
    stages = _stages(fields)
    tests: list[Test] = [("verdict", _BY_VERDICT.get(fields["verdict"]), fields["summary"][0]), *stages]
    if budget:
        tests = [(f"allow-{limit.name}", _BY_RESULT[limit.passed], limit.account) for limit in budget.limits]
        tests += [(stage, outcome, status) for stage, outcome, status in stages if status == "not checked"]
    gaps = [f"Not checked: {gap}." for gap in fields["not_checked"]]
    tests += [(gap, "skipped", gap) for gap in gaps]
    return _document(f"llava-trt diagnose {fields['model']}", tests, "\n".join([*fields["summary"], *gaps]))


def junit_without_result(reason: str) -> str:
    return _document("llava-trt diagnose", [("verdict", "error", reason)], reason)


def _document(title: str, tests: list[Test], summary: str) -> str:
    outcomes = [outcome for _, outcome, _ in tests]
    totals = {"tests": len(tests), "failures": outcomes.count("failure"), "errors": outcomes.count("error")}
    counts = {name: str(total) for name, total in totals.items()}
    root = Element("testsuites", counts)
    suite = SubElement(root, "testsuite", counts, name=title, skipped=str(outcomes.count("skipped")))
    SubElement(SubElement(suite, "properties"), "property", name="format_version", value="1")
    for name, outcome, message in tests:
        case = SubElement(suite, "testcase", classname="llava-trt.diagnose", name=name)
        if outcome:
            SubElement(case, outcome, message=message).text = None if outcome == "skipped" else summary
    SubElement(suite, "system-out").text = summary
    indent(root)
    return _NOT_XML.sub("\ufffd", tostring(root, "utf-8", xml_declaration=True).decode()) + "\n"


def _stages(fields: dict[str, Any]) -> list[Test]:
    blamed = {cause["stage"]: cause["evidence"] for cause in fields["causes"]}
    return [
        (stage, "failure" if stage in blamed else None if status == "agrees" else "skipped", blamed.get(stage, status))
        for stage, status in fields["stages"].items()
        if status != "absent"
    ]
