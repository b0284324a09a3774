"""A model, and how it is kept in a study or a file. Models are numbered and immutable."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace

from distreg_dask.artifacts import keys, records, service
from distreg_dask.artifacts.choices import Space
from distreg_dask.artifacts.keys import FITS, MODELS, PIN
from distreg_dask.core.arrays import Array
from distreg_dask.core.kernels import Kernel
from distreg_dask.core.labels import Target, transforms_of
from distreg_dask.core.local import Patches
from distreg_dask.core.metrics.calibration import Novelty, Probabilities
from distreg_dask.core.metrics.intervals import Intervals
from distreg_dask.core.metrics.outcomes import OutputCalibration
from distreg_dask.errors import InputError
from distreg_dask.readers import Schema
from distreg_storage import Document, Ledger, Store

# The names under which the ordinals and digests of the support, training and held-out bags go.
_BAG_ARRAYS = (
    ("ordinals", "digests"),
    ("trained", "trained_digests"),
    ("held_out.ordinals", "held_out.digests"),
)


@dataclass(frozen=True, eq=False)
class Model:
    """The function f(x) = intercept + Σ coefficients[i] · kernel(x, bag i), and its calibration.

    A local model blends several such functions, one for each of its `patches`.

    Attributes
    ----------
    bag_keys : (m,) array
        The support: the bags that have coefficients.
    coefficients : (m, width) array
        A local model has a row for each member of each patch instead.
    held_out : the predictions that the model was calibrated on. It has the ``bag_keys`` of some
        bags, their ``actual`` labels, their ``scores`` and, but for format 1, their squared
        distances to the ``nearest`` other group. If the bags were held out together, it also has
        the ``coefficients`` of the fit without them.
    trained : the keys of all the training bags, which are more than the support with landmarks
    number : the model's number in its study, or 0 until it has one
    read_as : if it was fitted to bags that were made from a table, the schema of that table
    """

    schema: Schema
    space: Space
    kernel: Kernel
    bag_keys: Array
    coefficients: Array
    intercept: Array
    outcomes: OutputCalibration
    held_out: Mapping[str, Array]
    trained: Array
    patches: Patches | None = None
    number: int = 0
    read_as: Schema | None = None

    @property
    def targets(self) -> tuple[Target, ...]:
        """The targets that the model predicts."""
        return self.outcomes.targets

    def record(self) -> records.Record:
        """Return the model as arrays and JSON, without its number or its bags' embeddings."""
        arrays, space = self.space.record()
        held_out = dict(self.held_out)
        bag_keys = (self.bag_keys, self.trained, held_out.pop("bag_keys"))
        for names, values in zip(_BAG_ARRAYS, bag_keys, strict=True):
            arrays.update(zip(names, keys.split_bag_keys(values), strict=True))
        arrays |= {"coefficients": self.coefficients, "intercept": self.intercept}
        arrays |= records.nested("held_out", held_out)
        arrays |= records.nested("novelty", self.outcomes.novelty.to_arrays())
        arrays |= records.nested("patches", self.patches.to_arrays() if self.patches else {})
        for index, calibration in enumerate(self.outcomes.calibrations):
            arrays |= records.nested(f"calibration.{index}", calibration.to_arrays())
        return arrays, {
            "schema": self.schema.to_json(),
            "embeddings": space.pop("embeddings"),
            "space": space,
            "kernel": asdict(self.kernel),
            "targets": [{"name": t.name, "classes": list(t.classes)} for t in self.targets],
            "transforms": transforms_of(self.targets),
            "ranges": {name: list(limits) for name, limits in self.outcomes.ranges.items()},
            **({"read_as": self.read_as.to_json()} if self.read_as else {}),
        }

    @classmethod
    def restore(cls, arrays: Mapping[str, Array], about: Document) -> Model:
        """Rebuild a model from its `record`."""
        targets = tuple(
            Target(t["name"], tuple(t["classes"]), about.get("transforms", {}).get(t["name"]))
            for t in about["targets"]
        )
        calibrations = tuple(
            (Probabilities if target.classes else Intervals).from_arrays(
                records.under(f"calibration.{index}", arrays)
            )
            for index, target in enumerate(targets)
        )
        ranges = {name: (low, high) for name, (low, high) in about["ranges"].items()}
        novelty = Novelty.from_arrays(records.under("novelty", arrays))
        arrays, patches = dict(arrays), records.under("patches", arrays)
        support, trained, held_out = (
            keys.join_bag_keys(arrays.pop(ordinals), arrays.pop(digests, None))
            for ordinals, digests in _BAG_ARRAYS
        )
        return cls(
            Schema.from_json(about["schema"]),
            Space.restore(arrays, {**about["space"], "embeddings": about["embeddings"]}),
            Kernel(**about["kernel"]),
            support,
            arrays["coefficients"],
            arrays["intercept"],
            OutputCalibration(targets, calibrations, ranges, novelty),
            {**records.under("held_out", arrays), "bag_keys": held_out},
            trained,
            Patches.from_arrays(patches) if patches else None,
            read_as=Schema.from_json(about["read_as"]) if "read_as" in about else None,
        )


def put(store: Store, model: Model) -> str:
    """Store a model's content, and return its key."""
    arrays, about = model.record()
    key = keys.content_key(FITS, arrays, about)
    store.put(key, arrays, about, durable=True)
    return key


def summary(store: Store, number: int) -> Document:
    """Return a model's entry in the ledger, in which ``fit`` is the key of its content."""
    ledger = Ledger(store, MODELS)
    entry = ledger.read(number)
    if entry is None:
        known = ledger.numbers()
        newest = ", ".join(map(str, known[:-13:-1]))
        if known and not number:
            raise InputError("No model is in service. Run `distreg fit`, or name a model.")
        advice = f"The newest are {newest}." if known else "Run `distreg fit` first."
        raise InputError(f"There is no model{f' {number}' if known else ' yet'}. {advice}")
    return entry


def load(store: Store, number: int | None = None) -> Model:
    """Load a model by its number, or by default the one in service."""
    number = in_service(store) if number is None else number
    key = summary(store, number)["fit"]
    return replace(Model.restore(store.get(key), store.attributes(key) or {}), number=number)


def pinned(store: Store) -> int | None:
    """Return the number of the pinned model, if there is one."""
    pin = store.recall(PIN, lambda: store.read(PIN))
    return None if pin is None else int(pin["model"])


def in_service(store: Store) -> int:
    """Return the number of the pinned model, or else of the last one served, or else 0."""
    return pinned(store) or service.read(store).model
