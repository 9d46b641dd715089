"""`llava-trt serve`."""

import os
from typing import Annotated

from cyclopts import Group, Parameter, validators

from llava_trt.cli.flags import LoadFlags
from llava_trt.cli.output import Status, note
from llava_trt.client.addresses import HostRules
from llava_trt.cluster.options import ReplicaOptions
from llava_trt.errors import UserError
from llava_trt.options import LoadOptions
from llava_trt.server.options import ServeOptions

KEY_VARIABLE = "LLAVA_TRT_API_KEY"

ServerFlags = Annotated[ServeOptions, Parameter(name="*", group=Group("Server options"), negative_bool=())]
ReplicaFlags = Annotated[ReplicaOptions, Parameter(name="*", group=Group("Cluster options"), show_default=False)]


def run(
    model: str,
    /,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    drain_timeout: Annotated[int, Parameter(validator=validators.Number(gte=0))] = 30,
    server: ServerFlags = ServeOptions(),  # noqa: B008  (frozen)
    options: LoadFlags = LoadOptions(),  # noqa: B008
    cluster: ReplicaFlags = ReplicaOptions(),  # noqa: B008
) -> Status:
    """Serve a model over the OpenAI API.

    Parameters
    ----------
    model
        A hub id, a checkpoint folder or an engine folder.
    host
        The address to listen on. 0.0.0.0 lets other machines in.
    port
        0 takes any free port.
    drain_timeout
        Seconds that requests in progress get to finish after SIGTERM or Ctrl-C.
    """
    from llava_trt.engine.load import load
    from llava_trt.server.listen import bind, serve, url_of, warn_if_exposed
    from llava_trt.server.warm_up import create_warm_app

    server = server.model_copy(update={"api_key": _api_key(server.api_key)})
    # Mistakes show before the model loads, which can take minutes.
    HostRules.parse(server.allow_image_host)
    with bind(host, port) as listener:
        warn_if_exposed(listener.getsockname()[0], server.api_key)
        chosen, name = options.model_dump(exclude_unset=True), server.served_model_name or model
        if cluster.replicas or cluster.ray is not None:
            from llava_trt.server.front import open_front

            with open_front(model, chosen, server, cluster, url_of(listener)) as front:
                note(f"Loaded {name} on the {front.backend} back end.")
                serve(front.app, listener, drain_timeout, server.client_timeout)
        else:
            with load(model, **chosen) as loaded:
                app = create_warm_app(loaded, server)
                note(f"Loaded {name} on the {loaded.backend} back end.")
                serve(app, listener, drain_timeout, server.client_timeout)
    return Status.DONE


def _api_key(flag: str | None) -> str | None:
    key = os.environ.get(KEY_VARIABLE) if flag is None else flag
    if key is None:
        return None
    # A key read from a file ends in a newline. An empty one is a secret that failed to arrive.
    key = key.strip()
    if not (key and key.isascii() and key.isprintable()):
        raise UserError(f"The API key is empty or not printable ASCII. Fix or remove --api-key and {KEY_VARIABLE}.")
    return key
