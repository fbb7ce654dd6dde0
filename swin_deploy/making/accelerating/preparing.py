"""The steps of `accelerate`: open the stored bundle or export one, and make the module that runs it."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from swin_deploy.bundle.store import Bundle, open_bundle
from swin_deploy.errors import InputError
from swin_deploy.making.accelerating.arguments import CallReader
from swin_deploy.making.accelerating.digests import digest, settings_digest, weights_digest
from swin_deploy.making.accelerating.record import Behaviour, Record
from swin_deploy.making.accelerating.running import TorchRunner
from swin_deploy.making.accelerating.stand_in import check_can_stand_in, stand_in
from swin_deploy.making.pipeline.request import Request, parse_request
from swin_deploy.making.whole.opening.modules import starts_with_a_volume, unwrapped
from swin_deploy.serving.runners import check_threads
from swin_deploy.support.progress import log, step
from swin_deploy.support.scratch import Scratch

if TYPE_CHECKING:
    from swin_deploy.making.accelerating.observing import Observer


def accelerated(
    module: Any, output: str | os.PathLike[str] | None, threads: int | None, keywords: dict[str, Any]
) -> nn.Module:
    if not isinstance(module, nn.Module):
        raise InputError(f"accelerate takes an nn.Module, and this is a {type(module).__name__}. Load the model first.")
    module = unwrapped(module)
    check_can_stand_in(module)
    check_threads(threads)
    job = _Job.of(module, keywords)
    with Scratch() as scratch:  # An open runner needs its files no more.
        folder = scratch / "bundle" if output is None else Path(output).absolute()
        bundle, behaviour = job.stored(folder) or job.exported(folder)
        threads = threads or torch.get_num_threads()
        runner = TorchRunner(bundle, threads, behaviour.takes_any_batch, is_stored=output is not None)
    reader = CallReader(module, bundle.manifest.signature.inputs, job.constants(bundle))
    return stand_in(module, runner, reader, behaviour, job.weights)


@dataclass(frozen=True)
class _Job:
    """A module and export's keywords for it. `weights`, `settings` and `asked` are the hashes of those."""

    module: nn.Module
    keywords: dict[str, Any]
    request: Request
    weights: str
    settings: str
    asked: str

    @classmethod
    def of(cls, module: nn.Module, keywords: dict[str, Any]) -> _Job:
        for name, needed in (("outputs", "model"), ("input_type", "float32")):
            if keywords.get(name) not in (None, needed):
                raise InputError(f"An accelerated module takes and returns what the original does. Remove {name}.")
        keywords = keywords | {"outputs": "model"}
        options = dict(keywords)
        transform = options.pop("transform", None)
        request = parse_request(options, starts_with_a_volume(module))
        asked = digest([{group: dict(values) for group, values in vars(request).items()}, transform])
        return cls(module, keywords, request, weights_digest(module), settings_digest(module), asked)

    def constants(self, bundle: Bundle) -> dict[str, Any]:
        examples = self.request.graph.example_inputs
        given = examples if isinstance(examples, dict) else {}
        return {name: value for name, value in given.items() if name not in bundle.manifest.signature.inputs}

    def stored(self, folder: Path) -> tuple[Bundle, Behaviour] | None:
        """The module is run only if its settings seem to differ, or if its result's class is a local one."""
        try:
            bundle = open_bundle(folder)
        except InputError:  # Export replaces a damaged bundle, and refuses any other folder.
            return None
        record = Record.read(bundle)
        if not record or (record.weights, record.keywords) != (self.weights, self.asked):
            log.info("%s was made from other weights or keywords, so it is exported again", folder)
            return None
        if self.settings in (record.settings, record.settled_settings):
            with suppress(LookupError):
                return bundle, Behaviour.from_json(record.behaviour)
        with suppress(InputError):  # With other settings, it may not run as the bundle does.
            observer = self._observer(bundle)
            if observer.settled_settings == record.settled_settings:
                with suppress(LookupError):
                    return bundle, Behaviour.from_json(record.behaviour)
                return bundle, observer.behaviour()
        log.info("%s was made from a module with other settings or code, so it is exported again", folder)
        return None

    def exported(self, folder: Path) -> tuple[Bundle, Behaviour]:
        from swin_deploy.making.pipeline.export import export_bundle  # A stored bundle opens without these imports.

        bundle = export_bundle(self.module, folder, self.keywords)
        if bundle.manifest.preprocessing.masks_padding:
            raise InputError("The module acts on a pixel_mask. Give accelerate one, or None, in example_inputs.")
        with step("Seeing what the module returns"):
            observer = self._observer(bundle)
            behaviour = observer.behaviour()
        Record(self.weights, self.asked, self.settings, observer.settled_settings, behaviour.to_json()).write(bundle)
        return bundle, behaviour

    def _observer(self, bundle: Bundle) -> Observer:
        from swin_deploy.making.accelerating.observing import Observer

        return Observer(self.module, bundle, self.constants(bundle), self.request.graph.keep or ())
