"""`llava-trt cache`: list and prune the cache."""

from datetime import datetime
from typing import Annotated

from cyclopts import App, Parameter

from llava_trt.cli.flags import JsonFlag
from llava_trt.cli.output import Status, note, say, say_json, say_table
from llava_trt.errors import UserError

run = App(name="cache", help="List and prune the cache.", result_action="return_value")
_SECONDS_A_DAY = 86_400


@run.command(name="list")
@run.default
def list_entries(*, as_json: JsonFlag = False) -> Status:
    """List the cached engines, calibrations, reference traces and data sets."""
    from llava_trt.engine.cache import entries
    from llava_trt.storage import cache_dir

    found = entries()
    if as_json:
        rows = [{"name": e.name, "bytes": e.nbytes, "last_used": e.last_used.isoformat()} for e in found]
        say_json({"cache_dir": str(cache_dir()), "entries": rows})
        return Status.DONE
    say(f"The cache, {cache_dir()}, holds {sum(entry.nbytes for entry in found) / 1e6:,.0f} MB.")
    if found:
        cells = [(entry.name, f"{entry.nbytes / 1e6:,.1f}", f"{entry.last_used:%Y-%m-%d %H:%M}") for entry in found]
        say_table(("name", "MB", "last used"), cells)
    return Status.DONE


@run.command
def prune(
    *names: str,
    older_than: float | None = None,
    everything: Annotated[bool, Parameter(name="--all", negative=())] = False,
    as_json: JsonFlag = False,
) -> Status:
    """Delete entries from the cache. They are made again when needed.

    Parameters
    ----------
    names
        Entries as `cache list` names them, or a kind such as engines or traces.
    older_than
        Only entries that have not been used for this many days.
    everything
        Every entry.
    """
    from llava_trt.engine.cache import entries

    if everything == (bool(names) or older_than is not None):
        raise UserError("Say what to delete: names, --older-than DAYS or both; or else --all alone.")
    if older_than is not None and not older_than >= 0:
        raise UserError(f"--older-than takes a number of days, not {older_than}. Give 0 or more.")
    found = entries()
    matches = {name: [e for e in found if name.rstrip("/") in (e.name, e.name.split("/")[0])] for name in names}
    if unknown := [name for name, matched in matches.items() if not matched]:
        raise UserError(f"The cache has no entry {unknown[0]!r}. See `llava-trt cache list`.")
    now, removed = datetime.now().astimezone(), []
    for entry in found:
        named = not names or any(entry in matched for matched in matches.values())
        if named and (older_than is None or (now - entry.last_used).total_seconds() >= older_than * _SECONDS_A_DAY):
            if entry.remove():
                removed.append(entry)
            else:
                note(f"Kept {entry.name}, which a build or a diagnosis is writing.")
    freed = sum(entry.nbytes for entry in removed)
    if as_json:
        say_json({"removed": [entry.name for entry in removed], "bytes": freed})
    else:
        say(f"Deleted {len(removed)} of {len(found)} entries, {freed / 1e6:,.0f} MB.")
    return Status.DONE
