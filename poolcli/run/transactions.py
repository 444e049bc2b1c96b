"""The transaction and the journal that suit an output: a new one on a disk, a store amended in place, or a bucket."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from poolcli.errors import writing
from poolcli.plan.plan import Plan
from poolcli.run import stores
from poolcli.run.guards import OutputExists
from poolcli.run.inputs import OpenInput
from poolcli.run.journal import DiskJournal, Journal, Saved, open_journal
from poolcli.run.remote_journal import RemoteJournal
from poolcli.run.sidecars import Sidecars
from poolcli.run.stages import Progress
from poolcli.storage.remote import Url
from poolcli.storage.transaction import Transaction
from poolcli.storage.upload import AnyTransaction, RemoteTransaction


def begin(plan: Plan, sidecars: Sidecars) -> AnyTransaction:
    output, options = plan.outputs[-1], plan.options
    if isinstance(output.path, Url):
        return RemoteTransaction(
            output.path, output.format.markers, resumable=options.resume, memory=options.memory
        )
    if options.in_place:
        return stores.amendment(plan)
    names = (*sidecars.names, *output.layout.files)
    return Transaction(output.path, names, removed=sidecars.stale, resumable=options.resume)


def journal(
    transaction: AnyTransaction, plan: Plan, opened: Sequence[OpenInput], saved: Saved | None
) -> contextlib.AbstractContextManager[Journal]:
    kind = RemoteJournal if isinstance(transaction, RemoteTransaction) else DiskJournal
    return open_journal(transaction, plan, opened, saved, kind)


def while_held(transaction: AnyTransaction, progress: Progress) -> Progress:
    """`progress`, which also stops a run whose remote output another run has taken over."""
    if not isinstance(transaction, RemoteTransaction):
        return progress

    def checked(share: float, size: int) -> None:
        transaction.check_held()
        progress(share, size)

    return checked


def commit(transaction: AnyTransaction, plan: Plan, replaces: bool) -> None:
    path = plan.outputs[-1].path
    with writing(path):
        try:
            transaction.commit(replace=replaces)
        except FileExistsError:
            raise OutputExists(path, "another run has just written it. Give --force to replace it.") from None
