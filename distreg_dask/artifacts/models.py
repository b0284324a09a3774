"""A model, and how it is kept in a study or a file. Models are numbered and immutable."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace

from distreg_dask.artifacts import embeddings, records
from distreg_dask.artifacts.choices import Space
from distreg_dask.artifacts.keys import FITS, MODELS, PIN
from distreg_dask.core.arrays import Array
from distreg_dask.core.kernels import Kernel
from distreg_dask.core.labels import Target
from distreg_dask.core.metrics.calibration import Intervals, Novelty, Probabilities
from distreg_dask.core.metrics.outcomes import Outcomes
from distreg_dask.errors import InputError
from distreg_dask.readers import Schema
from distreg_storage import Document, Ledger, Store, fingerprint


@dataclass(frozen=True, eq=False)
class Model:
    """f(x) = intercept + Σ coefficients[i] · kernel(x, bag i), over the bags with `bag_keys`.

    Attributes
    ----------
    coefficients : (n, width)
    trained : the ordinals of all the bags that it was fitted on: `bag_keys`, unless those are only
        landmarks
    held_out : what the model was calibrated on. ``ordinals``, their ``actual`` labels and their
        ``scores``; and, if they were held out together, that fit's ``coefficients``
    number : its place in the study, or 0 until it has one
    """

    schema: Schema
    space: Space
    kernel: Kernel
    bag_keys: Array
    coefficients: Array
    intercept: Array
    outcomes: Outcomes
    held_out: Mapping[str, Array]
    trained: Array
    number: int = 0

    @property
    def targets(self) -> tuple[Target, ...]:
        """What it predicts."""
        return self.outcomes.targets

    def record(self) -> records.Record:
        """Everything but the number, and the embeddings of the bags."""
        arrays, space = records.describe_space(self.space.encoder, self.space.geometry)
        arrays |= {
            "ordinals": self.bag_keys,
            "coefficients": self.coefficients,
            "intercept": self.intercept,
        }
        arrays["trained"] = self.trained
        arrays |= records.nested("held_out", self.held_out)
        arrays |= records.nested("novelty", self.outcomes.novelty.to_arrays())
        for index, calibration in enumerate(self.outcomes.calibrations):
            arrays |= records.nested(f"calibration.{index}", calibration.to_arrays())
        return arrays, {
            "schema": self.schema.to_json(),
            "space": space,
            "embeddings": embeddings.folders(self.space.encoder),
            "kernel": asdict(self.kernel),
            "targets": [{"name": t.name, "classes": list(t.classes)} for t in self.targets],
            "ranges": {name: list(limits) for name, limits in self.outcomes.ranges.items()},
        }

    @classmethod
    def restore(cls, arrays: Mapping[str, Array], about: Document) -> Model:
        """The inverse of `record`."""
        targets = tuple(Target(t["name"], tuple(t["classes"])) for t in about["targets"])
        calibrations = tuple(
            (Probabilities if target.classes else Intervals).from_arrays(
                records.under(f"calibration.{index}", arrays)
            )
            for index, target in enumerate(targets)
        )
        ranges = {name: (low, high) for name, (low, high) in about["ranges"].items()}
        novelty = Novelty.from_arrays(records.under("novelty", arrays))
        return cls(
            Schema.from_json(about["schema"]),
            Space(*records.restore_space(arrays, about["space"])),
            Kernel(**about["kernel"]),
            arrays["ordinals"],
            arrays["coefficients"],
            arrays["intercept"],
            Outcomes(targets, calibrations, ranges, novelty),
            records.under("held_out", arrays),
            arrays["trained"],
        )


def put(store: Store, model: Model) -> str:
    """Store a model's content, and return its key."""
    arrays, about = model.record()
    key = f"{FITS}/{fingerprint(arrays, about)}"
    store.put(key, arrays, about, durable=True)
    return key


def summary(store: Store, number: int) -> Document:
    """What was recorded about a model when it was fitted. ``fit`` is the key of its content."""
    ledger = Ledger(store, MODELS)
    entry = ledger.read(number)
    if entry is None:
        known = ledger.numbers()
        newest = ", ".join(map(str, known[:-13:-1]))
        advice = f"The newest are {newest}." if known else "Run `distreg fit` first."
        raise InputError(f"There is no model{f' {number}' if known else ' yet'}. {advice}")
    return entry


def load(store: Store, number: int | None = None) -> Model:
    """A model by number, or the one in service."""
    number = in_service(store) if number is None else number
    key = summary(store, number)["fit"]
    return replace(Model.restore(store.get(key), store.attributes(key) or {}), number=number)


def pinned(store: Store) -> int | None:
    """The number of the pinned model, if there is one."""
    pin = store.read(PIN)
    return None if pin is None else int(pin["model"])


def in_service(store: Store) -> int:
    """The number of the pinned model, or else of the newest, or else 0."""
    return pinned(store) or Ledger(store, MODELS).head()
