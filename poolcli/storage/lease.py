"""A lock in a bucket: a small file that its holder keeps rewriting, so that others can tell that it lives."""

from __future__ import annotations

import json
import logging
import os
import threading
import time
from typing import Any

from poolcli.errors import RemoteError
from poolcli.storage.remote import Url

log = logging.getLogger(__name__)

_BEAT_SECONDS = 2.0
_PATIENCE_SECONDS = 15.0


class Lease:
    """Reads the lock's file. Its `note` outlives a holder, and tells the next one how far that came."""

    def __init__(self, url: Url) -> None:
        self._url = url
        self._name = os.urandom(16).hex()
        self._turn = threading.Lock()
        self._stopped = threading.Event()
        self._read()

    def _read(self) -> None:
        with self._url.server.asking(self._url):
            reply = self._url.server.store().read(self._url.key).result()
        self._version, self.exists = reply.stamp.generation, reply.state == "value"
        try:
            content = json.loads(reply.value)
            self.holder, self.note = content["holder"], content["note"]
        except (ValueError, LookupError, TypeError):
            self.holder = self.note = None

    def _write(self, holder: str | None, note: Any) -> bool:
        """False if another has written it since it was last read or written here."""
        content = json.dumps({"holder": holder, "note": note, "beat": time.time()}).encode()
        with self._url.server.asking(self._url):
            written = self._url.server.store().write(self._url.key, content, if_equal=self._version).result()
        if written.generation:
            self._version, self.exists, self.holder, self.note = written.generation, True, holder, note
            return True
        # A write whose answer was lost finds itself in its own way when it is sent again.
        self._read()
        return self.holder == self._name and self._write(holder, note)

    def is_free(self) -> bool:
        """Whether nobody holds it, or its holder has stopped. Clocks differ, so only watching can tell."""
        if self.holder:
            log.info("Waiting to see whether the run that holds %s still lives.", self._url)
        seen, deadline = self._version, time.monotonic() + _PATIENCE_SECONDS
        while self.holder and self._version == seen and time.monotonic() < deadline:
            time.sleep(_BEAT_SECONDS / 2)
            self._read()
        return not self.holder or self._version == seen

    def take(self, note: Any) -> bool:
        """Take a free lock. False if another run came first."""
        if is_taken := self._write(self._name, note):
            threading.Thread(target=self._beat, name="poolcli-lease", daemon=True).start()
        return is_taken

    def _beat(self) -> None:
        while not self._stopped.wait(_BEAT_SECONDS):
            try:
                self.renew()
            except RemoteError as error:
                log.info("The lock was not renewed: %s", error)

    @property
    def is_held(self) -> bool:
        """As far as the last renewal showed."""
        return self.holder == self._name

    def renew(self, note: Any = None) -> bool:
        """False if another run has taken it over."""
        with self._turn:
            return self.is_held and not self._stopped.is_set() and self._write(self._name, note or self.note)

    def release(self, *, keep_note: bool) -> None:
        self._stopped.set()
        with self._turn:
            if self.is_held and keep_note:
                self._write(None, self.note)
            elif self.is_held:
                self._url.unlink()

    def stop(self) -> None:
        """Let it lapse, without asking the server."""
        self._stopped.set()
