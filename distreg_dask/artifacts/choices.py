"""Whatever is chosen from the data is frozen here, so that new bags leave old work valid.

There are two layers. A `Space` (encoder, views and their weights) decides the embeddings and the
tiles; it is chosen again only on request, or when the labelled bags have doubled. A `Tuning`
(kernel, length scale, ridge) belongs to a space and a set of targets, and costs no tile.
"""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import product

from distreg_dask.artifacts import records
from distreg_dask.artifacts.keys import SPACES, TUNINGS
from distreg_dask.core.encoder import Encoder, Geometry
from distreg_dask.core.labels import Target
from distreg_dask.settings import RegressionSettings
from distreg_storage import Store, fingerprint


@dataclass(frozen=True, eq=False)
class Space:
    """The Hilbert space in which bags are compared."""

    encoder: Encoder
    geometry: Geometry

    @cached_property
    def key(self) -> str:
        """A fingerprint of its content."""
        return fingerprint(*records.describe_space(self.encoder, self.geometry))

    def weights(self) -> dict[str, float]:
        """The weight of each view, under the names that people know them by."""
        views = self.encoder.views
        return {
            views[view_name].embedding.name if view_name == "embedding" else view_name: weight
            for view_name, weight in self.geometry.weights.items()
        }


@dataclass(frozen=True, eq=False)
class FrozenSpace:
    """A space, and what it was chosen on: the targets, and the bags' count and fingerprint.

    Bags from `next_ordinal` on came later.
    """

    space: Space
    targets: tuple[str, ...]
    n_bags: int
    next_ordinal: int
    basis: str

    def outgrown(self, count: int) -> bool:
        """Whether `count` labelled bags call for choosing again."""
        return count >= 2 * self.n_bags


@dataclass(frozen=True)
class Tuning:
    """A kernel and a ridge. The ridge is `settled` once it has been tried at full size."""

    kernel: str
    length_scale: float
    ridge: float
    settled: bool
    basis: str


def frozen_space(store: Store, recipe: str) -> FrozenSpace | None:
    """The space last chosen under these embedding settings."""
    for key in reversed(store.children(f"{SPACES}/{recipe}")):
        if (about := store.attributes(key)) is not None:
            space = Space(*records.restore_space(store.get(key), about))
            return FrozenSpace(
                space,
                tuple(about["targets"]),
                about["n_bags"],
                about["next_ordinal"],
                about["basis"],
            )
    return None


def freeze_space(store: Store, recipe: str, frozen: FrozenSpace) -> None:
    """Make a space the one that these settings use from now on."""
    arrays, about = records.describe_space(frozen.space.encoder, frozen.space.geometry)
    key = successor(store, f"{SPACES}/{recipe}", frozen.space.key)
    about |= {
        "targets": list(frozen.targets),
        "n_bags": frozen.n_bags,
        "next_ordinal": frozen.next_ordinal,
        "basis": frozen.basis,
    }
    store.put(key, arrays, about, durable=True)


def successor(store: Store, folder: str, content: str) -> str:
    """A key that sorts after all others in a folder. Two writers never share one by accident."""
    last = [key.rpartition("/")[2] for key in store.children(folder)[-1:]]
    return f"{folder}/{int(last[0].partition('-')[0]) + 1 if last else 1:08d}-{content}"


@dataclass(frozen=True)
class TuningStore:
    """The tunings of one space for some targets, each filed under what the user had fixed."""

    store: Store
    space: Space
    targets: tuple[Target, ...]
    settings: RegressionSettings

    def save(self, tuning: Tuning) -> None:
        """Freeze the tuning for these settings."""
        given = self.settings
        self.store.write(self._key(given.kernel, given.length_scale, given.ridge), asdict(tuning))

    def find(self, strictly: bool = False) -> Tuning | None:
        """The frozen tuning. Unless `strictly`, a value fixed only now overrides that alone."""
        given = self.settings
        fixed = (given.kernel, given.length_scale, given.ridge)
        looser = product(*(dict.fromkeys([value, None]) for value in fixed))
        for kernel, length_scale, ridge in [fixed] if strictly else looser:
            found = self.store.read(self._key(kernel, length_scale, ridge))
            if found is not None and given.kernel in (None, found["kernel"]):
                tuning = Tuning(**found)
                return replace(
                    tuning,
                    length_scale=given.length_scale or tuning.length_scale,
                    ridge=given.ridge or tuning.ridge,
                    settled=tuning.settled or given.ridge is not None,
                )
        return None

    def _key(self, *fixed: object) -> str:
        kinds = [(target.name, bool(target.classes)) for target in self.targets]
        recipe = fingerprint(kinds, self.settings.fit_intercept, fixed)
        return f"{TUNINGS}/{self.space.key}/{recipe}.json"
