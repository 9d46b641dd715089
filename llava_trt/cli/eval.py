"""`llava-trt eval`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Group, Parameter

from llava_trt.cli.flags import JsonFlag, LoadFlags
from llava_trt.cli.output import Status, note
from llava_trt.cli.score import show_score
from llava_trt.client.options import ServerOptions
from llava_trt.cluster.options import ClusterOptions
from llava_trt.options import LoadOptions
from llava_trt.requests.options import RunOptions

EvalFlags = Annotated[RunOptions, Parameter(name="*", show_default=False)]
ServerFlags = Annotated[ServerOptions, Parameter(name="*", group=Group("URL options"), show_default=False)]
ClusterFlags = Annotated[ClusterOptions, Parameter(name="*", group=Group("Cluster options"), show_default=False)]


def run(
    model: str,
    /,
    *,
    data: str,
    output: Annotated[Path, Parameter(name=("--output", "-o"))],
    settings: EvalFlags = RunOptions(),  # noqa: B008
    json: JsonFlag = False,
    options: LoadFlags = LoadOptions(),  # noqa: B008
    server: ServerFlags = ServerOptions(),  # noqa: B008
    cluster: ClusterFlags = ClusterOptions(),  # noqa: B008
) -> Status:
    """Run a multiple-choice benchmark such as MMBench.

    Parameters
    ----------
    model
        A hub id, a checkpoint folder, an engine folder, or the URL of an OpenAI-compatible server.
    data
        A question file, or a name such as MMBench_DEV_EN, MMBench_DEV_CN_V11, CCBench or hub:MMStar.
    output
        The run's folder. The same command resumes an interrupted run.
    """
    from llava_trt.multiple_choice.evaluate import evaluate

    given = {
        name: value
        for flags in (settings, options, server, cluster)
        for name, value in flags.model_dump(exclude_unset=True).items()
    }
    summary = evaluate(model, data, output, **given)
    note(f"Ran on {summary['backend']} with the {summary['prompt_style']} prompt. The run is in {output}.")
    if summary["failed"]:
        note("Run the same command again to retry the requests that failed.")
    show_score(summary, json)
    return Status.INCONCLUSIVE if summary["failed"] == summary["rows"] else Status.DONE
