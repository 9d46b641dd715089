"""Runs requests from the parent until it hangs up."""

import os
import signal
import socket
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress

from .jobs import Api, Job, Jobs, Model
from .wire import Channel, Message

SHUTDOWN_SECONDS = 10


def main(descriptor: str) -> None:
    run(descriptor, _serve)


def run(descriptor: str, serve: Callable[[Channel], None]) -> None:
    connection = socket.socket(fileno=int(descriptor))
    # If a rank inherited the socket, the parent would not notice this process die.
    connection.set_inheritable(False)
    channel = Channel(connection)
    try:
        serve(channel)
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # A normal exit would wait for TensorRT-LLM's threads. The parent ends the ranks.
    _end_group()


def end_soon() -> None:
    """In case TensorRT-LLM hangs while it shuts down."""
    threading.Timer(SHUTDOWN_SECONDS, _end_group).start()


def _serve(channel: Channel) -> None:
    model = Model(**channel.receive().fields)
    jobs = Jobs(channel, model.vocab_size)
    api = _open(model, jobs)
    with suppress(EOFError, BrokenPipeError):
        channel.send(Message("ready", {"settings": api.settings, "steers": api.steers}))
        while True:
            _handle(channel.receive(), api, jobs)
    end_soon()
    with suppress(Exception):  # Nobody is left to tell.
        for job_id in list(jobs.running):
            _handle(Message("cancel", {"id": job_id}), api, jobs)
        api.close()


def _open(model: Model, jobs: Jobs) -> Api:
    if model.api == "executor":
        from .executor_api import ExecutorApi

        return ExecutorApi(model, jobs)
    from .llm_api import LlmApi

    return LlmApi(model, jobs)


def _handle(message: Message, api: Api, jobs: Jobs) -> None:
    if message.kind == "submit":
        job = Job(**message.fields, rows=message.tensors.get("rows"), bias=message.tensors.get("bias"))
        jobs.running[job.id] = job
        try:
            job.handle = api.submit(job)
        except Exception as error:
            jobs.fail(job, f"{type(error).__name__}: {error}")
    elif message.kind == "cancel" and (dropped := jobs.drop(message.fields["id"])):
        api.cancel(dropped)
    elif message.kind == "choose" and (steered := jobs.running.get(message.fields["id"])):
        steered.choices.put(message.fields["token_id"])


def _end_group() -> None:
    """End this process and all that it started, even if the parent was killed and cannot."""
    if os.getpgrp() == os.getpid():
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(0)
