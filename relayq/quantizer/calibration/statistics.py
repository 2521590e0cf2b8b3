"""Holds what calibration saw, and reads and writes its file."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar, cast

from ...errors import QuantizationError
from ...files import PathLike
from ...formats.archive import is_zip_file, read_archive, write_archive
from ...ir import Graph
from .fingerprint import Fingerprint, functions_before_layers
from .observers import KINDS, Observation, merged
from .sites import IN_A_BRANCH

_FORMAT, _VERSION = "relayq statistics", 4
# An observation by its kind and the name of its tensor or layer.
Observations = Mapping[tuple[str, str], Observation]
Seen = TypeVar("Seen", bound=Observation)


def is_statistics_file(path: Path) -> bool:
    """NumPy's archives are zip files too."""
    return path.is_file() and path.suffix.lower() != ".npz" and is_zip_file(path)


def _is_optional(key: tuple[str, str]) -> bool:
    """A branch may have been taken in just one shard, and only some shards may have what the planner measures."""
    return key[0] in ("sensitivity", "alternatives") or key[1].endswith(IN_A_BRANCH)


def _required(observations: Observations) -> set[tuple[str, str]]:
    return set(itertools.filterfalse(_is_optional, observations))


def _together(ours: Observations, theirs: Observations) -> Observations:
    shared = {key: merged(value, theirs[key]) for key, value in ours.items() if key in theirs}
    return {key: value for key, value in {**ours, **theirs}.items() if _is_optional(key)} | shared


class Statistics:
    """Holds the ranges and correlations of a model's tensors on a dataset, from `relayq.calibrate`.

    Pass it to `quantize` in place of the dataset, with any options.
    """

    def __init__(
        self,
        model: str,
        samples: int,
        observations: Observations,
        source: str = "",
        behaviours: Sequence[Fingerprint] = (),
        functions: Mapping[str, list[str]] | None = None,
    ) -> None:
        self._model, self._observations, self._source = model, observations, source
        self._behaviours = behaviours  # one for each shape of input that shards began with; version 1 has none
        self._functions = functions or {}  # versions 1 and 2 have none
        self.samples = samples

    def __repr__(self) -> str:
        return f"<Statistics of {self.samples} samples{self._source and ', from ' + self._source}>"

    def merge(self, *others: Statistics) -> Statistics:
        """Return new statistics, of this shard of a dataset and of `others` together."""
        observations, behaviours = self._observations, list(self._behaviours)
        functions = self._functions
        for other in others:
            other._check_model(self._model, behaviours, functions)
            functions = functions or other._functions
            behaviours += [new for new in other._behaviours if not any(map(new.has_inputs_of, behaviours))]
            fewer, more = sorted(map(_required, (observations, other._observations)), key=len)
            # Earlier versions observed some tensors that this one leaves out.
            if not fewer <= more:
                raise QuantizationError(
                    f"{other._name} come from another TVM or importer. Calibrate every shard alike."
                )
            observations = _together(observations, other._observations)
        samples = self.samples + sum(other.samples for other in others)
        return Statistics(self._model, samples, observations, behaviours=behaviours, functions=functions)

    def save(self, path: PathLike) -> None:
        """Write one file, whole or not at all."""
        members = {
            f"{number}/{name}.npy": array
            for number, observation in enumerate(self._observations.values())
            for name, array in vars(observation).items()
        }
        manifest = {
            "model": self._model,
            "behaviours": list(map(dataclasses.asdict, self._behaviours)),
            "functions": self._functions,
            "samples": self.samples,
            "observations": list(self._observations),
        }
        write_archive(path, _FORMAT, _VERSION, manifest, members)

    @staticmethod
    def load(path: PathLike) -> Statistics:
        with read_archive(path, _FORMAT, _VERSION) as archive:
            observations = {
                (kind, name): KINDS[kind](
                    *(archive.array(f"{number}/{field.name}.npy") for field in dataclasses.fields(KINDS[kind]))
                )
                for number, (kind, name) in enumerate(archive.manifest["observations"])
            }
            manifest = archive.manifest
            behaviours = [Fingerprint(**fields) for fields in manifest.get("behaviours", ())]
            return Statistics(
                manifest["model"], manifest["samples"], observations, str(path), behaviours, manifest.get("functions")
            )

    @property
    def _name(self) -> str:
        return f"The statistics in {self._source}" if self._source else "These statistics"

    def _check_graph(self, hashes: Sequence[str], graph: Graph) -> None:
        model = self._model if self._model in hashes else hashes[0]
        behaviours = [behaviour.repeated_on(graph) for behaviour in self._behaviours]
        self._check_model(model, behaviours, functions_before_layers(graph))

    def _check_model(self, model: str, behaviours: Sequence[Fingerprint], functions: Mapping[str, list[str]]) -> None:
        """Raise if it is another model.

        The hash and `functions` vary by importer, so they count only if behaviour can't.
        """
        agreements = [ours.agreement(theirs) for ours in self._behaviours for theirs in behaviours]
        if differing := [name for agreement in agreements for name, same in agreement.items() if same is False]:
            raise QuantizationError(
                f"{self._name} are of another model: its weights or ops differ, and give other values for "
                f"{differing[0]}. Calibrate this one."
            )
        if model != self._model and not any(agreement and all(agreement.values()) for agreement in agreements):
            raise QuantizationError(
                f"{self._name} are of another model: its weights or input names differ. Calibrate this one."
            )
        for name, theirs in functions.items():
            is_confirmed = any(agreement.get(name) for agreement in agreements)
            if not is_confirmed and (unshared := set(theirs) ^ set(self._functions.get(name, theirs))):
                raise QuantizationError(
                    f"{self._name} are of another model: only one of the two has {min(unshared)!r} before "
                    f"{name}. Calibrate this one."
                )

    def _forget(self, kind: type[Observation]) -> None:
        self._observations = {key: x for key, x in self._observations.items() if not isinstance(x, kind)}

    def _has(self, wanted: type[Observation], name: str) -> bool:
        return (wanted.__name__.lower(), name) in self._observations

    def _get(self, wanted: type[Seen], name: str) -> Seen:
        kind = wanted.__name__.lower()
        if (kind, name) not in self._observations:
            raise QuantizationError(
                f"{self._name} lack {name!r}, so the model was imported another way. Calibrate again."
            )
        return cast("Seen", self._observations[kind, name])
