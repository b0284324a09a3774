from dataclasses import dataclass

import numpy as np
import pytest

from distreg_dask.core.bags import BagArray
from distreg_dask.readers import Intake, ReadOptions, expand, gather

_GATHER_KEYWORDS = ("skip_bad", "keep", "known_sketches", "memory", "progress", "workers")


@dataclass
class ReadResult:
    """Everything that one call of `gather` gave."""

    intake: Intake
    bags: BagArray

    def __getattr__(self, name):
        return getattr(self.intake, name)

    @property
    def rows(self):
        """A tuple per point: the bag's id, the numeric features, then the categorical ones."""
        texts = [self.text(name) for name in self.schema.categorical]
        ids = np.repeat(self.bags.ids, self.bags.sizes)
        return list(zip(ids, *self.bags.points.T.tolist(), *texts, strict=True))

    @property
    def warnings(self):
        return " ".join(self.notes)

    def text(self, name):
        column = self.bags.categories[name]
        return column.levels[column.codes].tolist()

    def field(self, name):
        return self.parts.fields[name].tolist()


@pytest.fixture(scope="session")
def read():
    """Read sources whole. Keywords are reading options, or those of `gather`."""

    def read(sources, schema=None, **keywords):
        own = {key: keywords.pop(key) for key in _GATHER_KEYWORDS if key in keywords}
        with gather(expand(sources), ReadOptions.of(**keywords), schema, **own) as intake:
            return ReadResult(intake, intake.take(np.arange(len(intake.parts))))

    return read


@pytest.fixture
def save(tmp_path):
    """Write text or bytes to a file in a fresh folder."""

    def save(content, name="points.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture(scope="session")
def fcs():
    """The bytes of an FCS file, laid out by the standard, with a channel per (name, keywords)."""

    def fcs(data, channels, version="3.0", slack=0, **keywords):
        words = {"$PAR": len(channels), "$MODE": "L", "$BYTEORD": "1,2,3,4", "$DATATYPE": "F"}
        for n, (name, own) in enumerate(channels, 1):
            settings = {"N": name, "B": 32, "E": "0,0", "R": 1024} | own
            words |= {f"$P{n}{key}": value for key, value in settings.items()}
        words |= {f"${key}": value for key, value in keywords.items()}
        pairs = (f"{key}/{str(value).replace('/', '//')}/" for key, value in words.items())
        text = ("/" + "".join(pairs)).encode()
        start = 58 + len(text)
        spans = (58, start - 1, start, start + len(data) - 1 + slack, 0, 0)
        return f"FCS{version}    {''.join(f'{at:8}' for at in spans)}".encode() + text + data

    return fcs
