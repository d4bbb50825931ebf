"""Puts checkpoints from the store into a running engine."""

import threading
import traceback
from dataclasses import dataclass
from functools import partial

from service.admin_schemas import STARTUP, Activation, CheckpointList, StoredCheckpoint
from service.engine import canary
from service.engine.deployment import Deployment
from service.engine.engine import Engine
from service.engine.host import in_own_thread, release_memory
from service.engine.loop import Loop
from service.engine.shelf import Shelf, load_stored_gate
from service.engine.sizing import fits_another
from service.errors import InvalidInput, OutOfMemory, SidegateError
from service.model.content import ContentModel, load_content_model, read_config
from service.model.pair import ModelPair
from service.model.placement import Placement
from service.options import EngineOptions, ModelOptions
from service.schemas import Checkpoints
from service.store.gates import Checkpoint
from service.store.store import Choice, Chosen, Selection, Store


@dataclass(frozen=True)
class Startup:
    """What the server's own options chose."""

    models: ModelOptions
    gate: Checkpoint | None
    gate_given: bool
    """By --gate, and not by the preset."""
    reset: bool = False
    """Set the store's choice aside."""

    @property
    def given_digest(self) -> str | None:
        return self.gate.manifest.weights_sha256 if self.gate and self.gate_given else None

    def restore(self, choice: Choice) -> Choice:
        """What holds of the store's choice for these models. A new --gate overrides its gate."""
        if self.reset:
            return Choice()
        if self.given_digest in (None, choice.given_gate):
            return choice
        return Choice(active=Selection(content=choice.active.content))


class Activator:
    """One change at a time. A change that fails leaves the old checkpoints serving."""

    def __init__(self, store: Store, startup: Startup, limits: EngineOptions):
        """Load what the store says is active."""
        self.store, self._startup, self._lock = store, startup, threading.RLock()
        options = startup.models
        self._placement = Placement.choose(options.device, options.quantization)
        self._stored = store.choice(startup.models.key)
        self._choice = startup.restore(self._stored)
        self.swaps = self.failed_swaps = 0
        models = ModelPair.load(options, self._load_content(self._choice.active.content))
        self._context, self.engine = models.context, Engine(models, limits)

    def start(self, with_gate: bool = True) -> None:
        """Check the active gate, and serve with it or without."""
        active, self._own_gate_fits = self._choice.active, with_gate
        if not with_gate:
            self._choice = Choice(active=(active := Selection(content=active.content, gate=None)))
        content = self.engine.deployment.models.content
        self.engine.deploy(self._deployment(content, self._load_gate(active.gate)))
        if self._stored.active.stored != active.stored:
            self._choice.given_gate = self._startup.given_digest
            self.store.choose(self._startup.models.key, self._choice)

    def listing(self) -> CheckpointList:
        previous = self._choice.previous
        return CheckpointList(
            checkpoints=list(self.store.checkpoints().values()),
            active=self._names(self._choice.active),
            previous=self._names(previous) if previous else None,
        )

    def gate_names(self) -> list[str]:
        """Those that a request can name, the active one first."""
        stored = [name for name, one in self.store.checkpoints().items() if one.kind == "gate"]
        own = self._startup.gate.name if self._startup.gate and self._own_gate_fits else None
        names = [self._names(self._choice.active).gate, own, *stored]
        return list(dict.fromkeys(filter(None, names)))

    def activate(self, name: str, together: Activation) -> Checkpoints:
        with self._lock:
            changes: dict[str, Chosen | None] = {"content": "startup", "gate": "startup"}
            if name != STARTUP:
                record = self.store.get(name)
                changes = {record.kind: record}
                if getattr(together, record.kind) not in (None, name):
                    raise InvalidInput(f"{name} is the {record.kind}; the body names another.")
            for kind in together.model_fields_set - (changes.keys() if name != STARTUP else set()):
                if (other := getattr(together, kind)) or kind == "gate":
                    changes[kind] = self._find(other, kind)
            return self._change(self._choice.active.model_copy(update=changes))

    def rollback(self) -> Checkpoints:
        with self._lock:
            if self._choice.previous is None:
                message = "There is no earlier activation to return to."
                raise SidegateError(message, code="no_previous", status=409)
            return self._change(self._choice.previous)

    def add(self, name: str, files: dict[str, str]) -> StoredCheckpoint:
        with self._lock:
            return in_own_thread(partial(self.store.add, name, files))

    def delete(self, name: str) -> None:
        with self._lock:
            self.store.delete(name)
            self._choice.previous = self.store.choice(self._startup.models.key).previous

    def _find(self, name: str | None, kind: str) -> Chosen | None:
        if name is None or name == STARTUP:
            return "startup" if name else None
        if (record := self.store.get(name)).kind != kind:
            raise InvalidInput(f"{name} is a {record.kind} checkpoint, not a {kind} one.")
        return record

    def _change(self, wanted: Selection) -> Checkpoints:
        if wanted != self._choice.active:  # Repeating an activation keeps what rollback returns to.
            failure = in_own_thread(partial(self._try, wanted))
            release_memory()
            if failure:
                self.failed_swaps += 1
                raise failure
            self.swaps += 1
        return self._names(wanted)

    def _try(self, wanted: Selection) -> SidegateError | None:
        engine = self.engine
        try:
            gate = self._load_gate(wanted.gate)
            if wanted.content == self._choice.active.content:
                self._commit(wanted, self._deployment(engine.deployment.models.content, gate))
            elif self._fits_beside(wanted.content):
                self._commit(wanted, self._deployment(self._load_content(wanted.content), gate))
            else:
                return self._replace(wanted, gate)
        except Exception as error:
            return _refusal(error)
        return None

    def _replace(self, wanted: Selection, gate: Checkpoint | None) -> SidegateError | None:
        """Drain, free the old content model, and load the new; or, failing that, the old again."""
        engine, old_gate = self.engine, self.engine.deployment.gate

        def bring_up(chosen: Chosen, gate: Checkpoint | None) -> Deployment:
            engine.loop.close()
            release_memory()
            content = self._load_content(chosen)
            engine.loop = Loop(ModelPair(content, self._context), engine.loop.options)
            return self._deployment(content, gate)

        with engine.unloaded():
            try:
                self._commit(wanted, bring_up(wanted.content, gate))
                return None
            except Exception as error:
                failure = _refusal(error)
            try:
                engine.deploy(bring_up(self._choice.active.content, old_gate))
            except Exception as error:
                engine.loop.close()
                return SidegateError(f"{failure} The old model did not load again either: {error}")
            return failure

    def _commit(self, wanted: Selection, deployment: Deployment) -> None:
        self._choice = self._record(wanted)
        self.engine.deploy(deployment)

    def _record(self, wanted: Selection) -> Choice:
        given = self._startup.given_digest
        choice = Choice(active=wanted, previous=self._choice.active, given_gate=given)
        self.store.choose(self._startup.models.key, choice)
        return choice

    def _deployment(self, content: ContentModel, gate: Checkpoint | None) -> Deployment:
        models = ModelPair(content, self._context)
        check = partial(canary.check, self.engine, models)
        canary.warm_up(self.engine, models)
        if gate:
            check(gate)
            canary.warm_up(self.engine, models, gate)
        return Deployment(models, gate, fetch=Shelf(self.store, self._startup.gate, check).fetch)

    def _fits_beside(self, chosen: Chosen) -> bool:
        """Whether the model can share the loop, and the memory, with the one that is serving."""
        models, loop = self.engine.deployment.models, self.engine.loop
        if isinstance(chosen, StoredCheckpoint):
            self.store.require_intact(chosen)  # Before anything is drained for it.
            with self.store.opened(chosen.name, chosen.digest, chosen.files) as folder:
                config = read_config(str(folder), chosen.name)
        else:
            config = read_config(self._startup.models.content_model, STARTUP)
        return models.content.has_shape_of(config) and fits_another(
            models, loop.options, loop.resident_bytes, loop.kv_tokens
        )

    def _load_content(self, chosen: Chosen) -> ContentModel:
        if not isinstance(chosen, StoredCheckpoint):
            return load_content_model(self._startup.models.content_model, self._placement)
        with self.store.opened(chosen.name, chosen.digest, chosen.files) as folder:
            return load_content_model(str(folder), self._placement, chosen.name)

    def _load_gate(self, chosen: Chosen | None) -> Checkpoint | None:
        if isinstance(chosen, StoredCheckpoint):
            return load_stored_gate(self.store, chosen)
        return self._startup.gate if chosen else None

    def _names(self, selection: Selection) -> Checkpoints:
        content, gate = selection.content, selection.gate
        named = self._startup.gate if isinstance(gate, str) else gate
        return Checkpoints(
            content=self._startup.models.content_model
            if isinstance(content, str)
            else content.name,
            gate=named.name if named else None,
        )


def _refusal(error: Exception) -> SidegateError:
    """A copy without the traceback, whose frames would keep the refused model in memory."""
    if isinstance(error, SidegateError) and error.code != "non_finite_logits":
        return SidegateError(str(error), code=error.code, status=error.status)
    if OutOfMemory.caused(error):
        return OutOfMemory("Memory ran out while loading; free some, or lower --kv-tokens.")
    cause = "".join(traceback.format_exception_only(error)).strip()
    return InvalidInput(f"The checkpoint does not run ({cause}); check it, and publish it again.")
