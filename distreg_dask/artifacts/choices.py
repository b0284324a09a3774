"""The choices that a fit makes from the data, which are frozen so that old work stays valid.

There are two layers. A `Space` (the encoder, its views and their weights) decides the embeddings
and the tiles. A `Tuning` (kernel, length scale and ridge) belongs to a space and a set of targets,
and changing it costs no tile. `pipeline.fit.freshness` decides when each is chosen again.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from itertools import product

from distreg_dask.artifacts import keys, records
from distreg_dask.core.arrays import Array
from distreg_dask.core.encoder import Encoder, Geometry
from distreg_dask.core.labels import Target
from distreg_dask.core.search.local_check import Hyperparameters
from distreg_dask.settings import RegressionSettings
from distreg_storage import Document, Store


@dataclass(frozen=True, eq=False)
class Space:
    """The Hilbert space in which bags are compared.

    Attributes
    ----------
    name : the fingerprint under which its tunings and tiles are stored
    folders : where each view's embeddings are stored, by view name
    """

    encoder: Encoder
    geometry: Geometry
    name: str
    folders: Mapping[str, str]

    @classmethod
    def new(cls, encoder: Encoder, geometry: Geometry) -> Space:
        """Return a space that has just been chosen, with the keys of today's stages."""
        name, folders = keys.space_name(encoder, geometry), keys.view_folders(encoder)
        return cls(encoder, geometry, name, folders)

    @classmethod
    def restore(cls, arrays: Mapping[str, Array], document: Document) -> Space:
        """Rebuild a space from its `record`, with the keys that it had then."""
        encoder, geometry = records.restore_space(arrays, document)
        name = document.get("name") or keys.space_name(encoder, geometry, versioned=False)
        folders = document.get("embeddings") or keys.view_folders(encoder, versioned=False)
        return cls(encoder, geometry, name, folders)

    def record(self) -> records.Record:
        """Return the space as arrays and JSON."""
        arrays, document = records.describe_space(self.encoder, self.geometry)
        return arrays, {**document, "name": self.name, "embeddings": dict(self.folders)}

    def weights(self) -> dict[str, float]:
        """Return the weight of each view. An embedding that the user named goes by that name."""
        views = self.encoder.views
        return {
            views[name].embedding.name if name == "embedding" else name: weight
            for name, weight in self.geometry.weights.items()
        }


@dataclass(frozen=True, eq=False)
class FrozenSpace:
    """A space, and the data that it was chosen on.

    Attributes
    ----------
    targets, n_bags : the targets' names, and the number of labelled bags
    next_ordinal : the bags from this ordinal on came later
    basis : a fingerprint of the bags and their labels
    terms : the transforms, groups and weights that the labels had, under names for messages
    """

    space: Space
    targets: tuple[str, ...]
    n_bags: int
    next_ordinal: int
    basis: str
    terms: Mapping[str, str]

    def outgrown(self, n_labelled: int) -> bool:
        """Return whether the labelled bags have doubled, which calls for choosing again."""
        return n_labelled >= 2 * self.n_bags


def frozen_space(store: Store, recipe: str) -> FrozenSpace | None:
    """Return the space last chosen under a recipe whose embeddings still behave as they did."""
    for key in reversed(store.children(keys.spaces_folder(recipe))):
        if (about := store.attributes(key)) is None:
            continue
        space = Space.restore(store.get(key), about)
        if not space.encoder.changed_embeddings():
            chosen_on = about["n_bags"], about["next_ordinal"], about["basis"]
            return FrozenSpace(space, tuple(about["targets"]), *chosen_on, about.get("terms", {}))
    return None


def freeze_space(store: Store, recipe: str, frozen: FrozenSpace) -> None:
    """Make a space the one that fits with this recipe use from now on."""
    arrays, about = frozen.space.record()
    about |= {
        "targets": list(frozen.targets),
        "n_bags": frozen.n_bags,
        "next_ordinal": frozen.next_ordinal,
        "basis": frozen.basis,
        "terms": dict(frozen.terms),
    }
    key = keys.next_in_sequence(store, keys.spaces_folder(recipe), frozen.space.name)
    store.put(key, arrays, about, durable=True)


@dataclass(frozen=True)
class Tuning:
    """The hyperparameters of the regression in a space. Its fields are stored under these names.

    Attributes
    ----------
    settled : whether the ridge is final, or was chosen on a sample and is still to be refined
    basis : a fingerprint of the bags and labels that it was chosen on
    local : the hyperparameters of local solves, which are not a whole study's, once they are chosen
    solver : ``landmarks`` or ``local``, once a study too large to solve exactly has tried both
    """

    kernel: str
    length_scale: float
    ridge: float
    settled: bool
    basis: str
    local: Hyperparameters | None = None
    solver: str | None = None

    @classmethod
    def from_json(cls, document: Document) -> Tuning:
        """Rebuild a stored tuning. One of format 1 was chosen when there were only landmarks."""
        local = document.get("local") and Hyperparameters(**document["local"])
        return cls(**{"solver": "landmarks", **document, "local": local})


@dataclass(frozen=True)
class TuningStore:
    """The tunings of one space for some targets, each filed under the values that the user gave."""

    store: Store
    space: Space
    targets: tuple[Target, ...]
    settings: RegressionSettings
    terms: Mapping[str, str]

    def save(self, tuning: Tuning) -> None:
        """Freeze the tuning for these settings."""
        given = self.settings
        self.store.write(self._key(given.kernel, given.length_scale, given.ridge), asdict(tuning))

    def find(self, strictly: bool = False) -> Tuning | None:
        """Return the frozen tuning for these settings, if there is one.

        Unless `strictly`, a tuning that left more to be chosen will do, and the values that the
        user now gives replace its own.
        """
        given = self.settings
        fixed = (given.kernel, given.length_scale, given.ridge)
        looser = product(*(dict.fromkeys([value, None]) for value in fixed))
        for kernel, length_scale, ridge in [fixed] if strictly else looser:
            found = self.store.read(self._key(kernel, length_scale, ridge))
            if found is not None and given.kernel in (None, found["kernel"]):
                tuning = Tuning.from_json(found)
                return replace(
                    tuning,
                    length_scale=given.length_scale or tuning.length_scale,
                    ridge=given.ridge or tuning.ridge,
                    settled=tuning.settled or given.ridge is not None,
                )
        return None

    def _key(self, *fixed: object) -> str:
        fixed += tuple(sorted(self.terms.items()))
        return keys.tuning_key(self.space.name, self.targets, self.settings.fit_intercept, fixed)
