"""What must hold before an output is written, so that no file is lost."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from poolcli.errors import OutputError, PoolError, writing
from poolcli.formats import registry
from poolcli.model.units import format_bytes
from poolcli.options import Options
from poolcli.plan.plan import Destination, Output, Plan, Spool
from poolcli.run import stores
from poolcli.run.inputs import OpenInput
from poolcli.run.journal import read_saved, refuse_saved_work
from poolcli.run.overwrites import refuse_inputs
from poolcli.storage import disk
from poolcli.storage.location import is_empty_folder, local_folder
from poolcli.storage.remote import AnyPath, Url
from poolcli.storage.transaction import sweep
from poolcli.storage.upload import RemoteTransaction, is_begun, is_whole


class OutputExists(OutputError):
    """Another run may have written it meanwhile, which --skip-existing accepts."""


def is_done(destination: Destination, sources: Sequence[str], options: Options) -> bool:
    """Whether --skip-existing leaves the output. It checks what needs only names, and sweeps up leftovers."""
    if options.in_place:  # Only its metadata tells.
        if not options.explain:
            stores.recover(destination)
        return False
    last = registry.last_file(destination.path)
    if "\0" in str(last):
        raise OutputError(last, "a file name cannot hold a NUL character. Choose another.")
    inputs = [registry.locate(spelled).path for spelled in sources]
    refuse_inputs({destination.path, last}, {*inputs, *map(registry.last_file, inputs)})
    if isinstance(last, Url):
        return _is_uploaded(last, options)
    if not options.explain:
        sweep(last)
    with writing(destination.path):
        # Outputs appear whole, so existing is enough.
        exists = options.skip_existing and os.path.exists(last) and not is_empty_folder(destination.path)
    if exists and (name := destination.location.pick) and not _holds(destination, name):
        raise OutputError(
            destination.path,
            f"it exists but has no array {name}, and an output is always a whole new file. Choose another name.",
        )
    return exists


def _is_uploaded(output: Url, options: Options) -> bool:
    markers = registry.REMOTE.markers
    with writing(output):
        if not options.explain:
            RemoteTransaction(output, markers, memory=options.memory).sweep()
        return options.skip_existing and is_whole(output, markers)


def _holds(destination: Destination, name: str) -> bool:
    stored_name = getattr(destination.format.module, "stored_name", str)
    held = {entry.name.strip("/") for entry in registry.list_arrays(destination.path)}
    return stored_name(name).strip("/") in held


def check(plan: Plan, opened: Sequence[OpenInput]) -> None:
    """Raise unless the run may begin."""
    output, options = plan.outputs[-1], plan.options
    inputs = _refuse_open_inputs(plan, opened)
    # A batch makes its folders, and a bucket needs none.
    if not (os.path.isdir(output.path.parent) or options.out_dir or isinstance(output.path, Url)):
        raise OutputError(output.path, f"the folder {output.path.parent} does not exist. Create it first.")
    _check_vacant(output, options)
    if options.in_place:
        stores.check_amendable(plan)
    if options.preview:
        _check_preview(Path(options.preview), inputs, options)


def check_again(plan: Plan, opened: Sequence[OpenInput]) -> bool:
    """Raise unless the finished output may be revealed. True if something has its name and will be replaced."""
    for each in opened:
        each.check_unchanged()
    return _check_vacant(plan.outputs[-1], plan.options)


def foreseen_refusal(plan: Plan, opened: Sequence[OpenInput]) -> PoolError | None:
    """For a dry run: why the real one would not begin."""
    if plan.outputs:
        _refuse_open_inputs(plan, opened)
        try:
            check(plan, opened)
            read_saved(plan.destination, plan.options, opened)
            check_room(plan)
        except OutputError as error:
            return error
    return None


def _refuse_open_inputs(plan: Plan, opened: Sequence[OpenInput]) -> list[AnyPath]:
    inputs = [path for each in opened for path in each.files]
    if not plan.options.in_place:
        refuse_inputs(_paths(plan.outputs[-1]), inputs)
    return inputs


def _paths(output: Output) -> list[AnyPath]:
    return [output.path.parent / name for name in output.layout.files]


def _check_preview(path: Path, inputs: Iterable[AnyPath], options: Options) -> None:
    refuse_inputs([path], inputs)
    if not os.path.isdir(path.parent) or os.path.isdir(path):
        raise OutputError(path, "it is a folder, or its folder does not exist. Choose another --preview.")
    if os.path.lexists(path) and not options.force:
        raise OutputError(
            path, f"it exists. Give {_force(options)} to replace it, or choose another --preview."
        )


def _force(options: Options) -> str:
    return "--force in place of --skip-existing" if options.skip_existing else "--force"


def _check_vacant(output: Output, options: Options) -> bool:
    """Raise unless the output may be written. True if something has its name and will be replaced."""
    with writing(output.path):
        if output.is_shared and not options.resume:
            refuse_saved_work(output.path)
        if (
            isinstance(output.path, Url)
            and not options.force
            and is_whole(output.path, output.format.markers)
        ):
            # Only a listing of all its chunks would tell whether --force may replace it.
            keep = ", or --skip-existing to keep it" * (not options.skip_existing)
            raise OutputExists(
                output.path, f"it exists. Give {_force(options)} to replace it if it is just one image{keep}."
            )
        taken = [] if options.in_place else _taken(output)
        if not taken or (output.format.is_folder and is_empty_folder(taken[0])):
            return False
        can_skip = not (options.force or options.skip_existing) and taken[-1] == _paths(output)[-1]
        # First, so that --force is suggested only where it would work.
        for path in (each for each in taken if isinstance(each, Url) or each.exists()):
            try:
                _check_replaceable(path, output)
            except OutputError as error:
                raise OutputExists(
                    error.path, error.problem + " --force never removes it." * options.force
                ) from None
    if not options.force:
        keep = ", or --skip-existing to keep it" * can_skip
        raise OutputExists(taken[-1], f"it exists. Give {_force(options)} to replace it{keep}.")
    return True


def _taken(output: Output) -> list[AnyPath]:
    """The output's names that exist."""
    if not isinstance(output.path, Url):
        return [path for path in _paths(output) if os.path.lexists(path)]
    store = output.path.afresh()
    if not is_whole(store, output.format.markers) and is_begun(store):
        return []
    return [store] if any(store.iterdir()) else []


def _check_replaceable(path: AnyPath, output: Output) -> None:
    if check_content := getattr(output.format.module, "check_replaceable", None):
        check_content(path, output.layout)
    elif output.format.is_folder or not path.is_file():
        kind = "a folder with files in it" if path.is_dir() else "something of another kind"
        raise OutputError(
            path,
            f"it exists, and is {kind}. Remove it yourself, or choose another name.",
        )


def check_room(plan: Plan) -> None:
    path, needed = plan.outputs[-1].path, plan.disk_bytes
    free = disk.free_bytes(folder := local_folder(path))
    if isinstance(path, Url):
        sinks = [sink for stage in plan.stages for sink in stage.sinks]
        if (needed := sum(sink.volume.nbytes for sink in sinks if isinstance(sink, Spool))) > free:
            raise OutputError(
                path,
                f"it needs {format_bytes(needed)} of temporary files, and {folder} has {format_bytes(free)} free. "
                "Give more --memory or smaller chunks and shards, or set TMPDIR to a larger folder.",
            )
    elif needed > free:
        raise OutputError(
            path,
            f"it needs {format_bytes(needed)} of disk, and {format_bytes(free)} is free. "
            f"Check that the shape {plan.stored(0).shape} is what you meant; then make room, or write it elsewhere.",
        )
