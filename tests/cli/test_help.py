import re
import shlex

from llava_trt.cli.main import _app
from llava_trt.client.options import ServerOptions
from llava_trt.cluster.options import ClusterOptions
from llava_trt.diagnosis.options import DiagnoseOptions
from llava_trt.options import LoadOptions, flag_for


def test_diagnose_starts_with_three_examples_and_a_few_flags_and_lists_the_rest(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    first, rest = cli("diagnose", "--help").out.split("Further options")
    flags = re.findall(r"^\W +(--[\w-]+)", first, re.MULTILINE)
    assert flags == ["--output", "--reference", "--data", "--prompt", "--image", "--recheck"]
    examples = re.findall(r"^\W llava-trt (.*report) ", first, re.MULTILINE)
    assert len(examples) == 3
    for example in examples:
        _app().parse_args(shlex.split(example), exit_on_error=False, print_error=False)
    others = (
        name for kind in (DiagnoseOptions, LoadOptions, ServerOptions, ClusterOptions) for name in kind.model_fields
    )
    assert {"--json", "--mmproj", *map(flag_for, others)} <= set(re.findall(r"--[\w-]+", rest))
