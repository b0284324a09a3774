"""The name under which Prefect keeps one study's deployments and artifacts apart from another's."""

import hashlib
import os
import re
import unicodedata

from distreg_dask.errors import without_secrets

_READABLE_LENGTH = 40


def study_slug(location: str | os.PathLike[str]) -> str:
    """Return a name for the study at a path or URL, such as ``cells-study-1f0c9a2e``.

    It holds the last two parts of the location, since so many studies are in a folder called
    ``study``, and a digest of the whole. It has only lower-case letters, digits and dashes, as the
    key of a Prefect artifact must. Credentials in a URL neither appear in it nor change it.
    """
    place = os.fspath(location).removeprefix("file://")
    if "://" in place:
        place = without_secrets(place).rstrip("/")
    else:
        place = os.path.abspath(os.path.expanduser(place))
    ending = " ".join(re.split(r"[/\\]+", place)[-2:])
    letters = unicodedata.normalize("NFKD", ending).encode("ascii", "ignore").decode()
    words = re.findall(r"[a-z0-9]+", letters.lower()[-_READABLE_LENGTH:])
    return "-".join([*words, hashlib.sha256(os.fsencode(place)).hexdigest()[:8]])
