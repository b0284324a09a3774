"""The keys under which a study stores everything. No other module builds one.

The key of a derived object is a fingerprint of all that the object was computed from: the keys of
its bags, its settings, and the version of every stage up to its own. A checkpoint can therefore
never be mistaken for another, and nothing ever has to be invalidated.

The functions here give the keys of what is computed *now*. A model records the keys that it needs,
and readers follow those, so that it outlives any change to this module.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from distreg_dask.artifacts import records
from distreg_dask.core.arrays import Array
from distreg_dask.core.encoder import Encoder, Geometry
from distreg_dask.core.kernels import Kernel
from distreg_dask.core.labels import Labels, Target
from distreg_dask.settings import EmbeddingSettings, RegressionSettings
from distreg_storage import Document, Store, fingerprint, lease

# The stages that store results, in the order in which they run. When a change alters what a stage
# computes, raise its version: that stage and all those after it are then computed again.
STAGE_VERSIONS = {"survey": 1, "embed": 1, "search": 1, "gram": 1, "solve": 1}
# Raise this when ``auto`` improves. Frozen choices stay valid, but `--retune` then makes new ones.
_AUTO_REVISION = 2

VERSIONS = "versions"
CATALOGS = "catalogs"
SHARDS = "shards"
MODELS = "models"
FITS = "fits"
SERVICE = "service"
HISTORY = "history"
PIN = "pin.json"
NOTES = "notes"

ENCODERS = "encoders"
FROZEN_ENCODERS = "frozen"
SPACES = "spaces"
TUNINGS = "tunings"
EVIDENCE = "evidence"
EMBEDDINGS = "embeddings"
LAYOUTS = "layouts"
TILES = "tiles"
SOLUTIONS = "solutions"
ANALYSES = "analyses"

# The folders whose content can be computed again, and all the folders of a study.
DERIVED = (
    ENCODERS,
    FROZEN_ENCODERS,
    SPACES,
    TUNINGS,
    EVIDENCE,
    EMBEDDINGS,
    LAYOUTS,
    TILES,
    SOLUTIONS,
    ANALYSES,
)
FOLDERS = (
    VERSIONS,
    CATALOGS,
    SHARDS,
    MODELS,
    FITS,
    SERVICE,
    HISTORY,
    *DERIVED,
    NOTES,
    lease.FOLDER,
)
# These hold a folder for each recipe, space or view. The others hold their entries directly.
NESTED = (SPACES, TUNINGS, EMBEDDINGS, LAYOUTS, TILES)

DIGEST_BITS = 30
_LINK = "link-"
_PREFERRED = "0-"  # This prefix sorts before every fingerprint.


def join_bag_keys(ordinals: Array, digests: Array | None) -> Array:
    """Combine ordinals and short digests into *bag keys*, which sort as the ordinals do.

    Derived data names a bag by its key, since an ordinal alone can come to mean another bag when a
    study is overwritten with a copy or a backup. Bags that were stored before digests were have the
    digest 0, as have all the bags of an object that stores no `digests`.
    """
    bag_keys: Array = ordinals.astype(np.int64) << DIGEST_BITS
    return bag_keys if digests is None else bag_keys | digests.astype(np.int64)


def split_bag_keys(bag_keys: Array) -> tuple[Array, Array]:
    """Return the int64 ordinals and the uint32 digests that `join_bag_keys` combined."""
    return bag_keys >> DIGEST_BITS, (bag_keys & (1 << DIGEST_BITS) - 1).astype(np.uint32)


def hashable_bags(bag_keys: Array) -> Array:
    """Return what stands for some bags in a fingerprint.

    Bags without digests go by their ordinals, under which their checkpoints are already stored.
    """
    ordinals, digests = split_bag_keys(bag_keys)
    return bag_keys if digests.any() else ordinals


def link_key(arrays: Mapping[str, Array], attributes: Document) -> str:
    """Return the key of a link, which lies among the shards."""
    return f"{SHARDS}/{_LINK}{fingerprint(arrays, attributes)}"


def is_link(key: str) -> bool:
    """Return whether one of a catalog's shards is a link to a user's store."""
    return key.startswith(f"{SHARDS}/{_LINK}")


def content_key(folder: str, arrays: Mapping[str, Array], attributes: Document) -> str:
    """Return the key of an object that is named after its own content, such as a shard."""
    return f"{folder}/{fingerprint(arrays, attributes)}"


def next_in_sequence(store: Store, folder: str, name: str) -> str:
    """Return a key that sorts after all others in a folder, and ends in a fingerprint `name`.

    Two writers may take the same number, but then share the key only if their content is the same.
    """
    last = [key.rpartition("/")[2] for key in store.children(folder)[-1:]]
    return f"{folder}/{int(last[0].partition('-')[0]) + 1 if last else 1:08d}-{name}"


def history_key(run: int) -> str:
    """Return the key of a numbered entry in the record of runs."""
    return f"{HISTORY}/{run:08d}.json"


def note_key(topic: str) -> str:
    """Return the key of what one scheduled run tells the next on a topic."""
    return f"{NOTES}/{topic}.json"


def recipe(settings: EmbeddingSettings, columns: Sequence[Sequence[str]]) -> str:
    """Fingerprint all that an encoder depends on except the bags: settings, code and columns."""
    embedding = settings.embedding and records.describe_embedding(settings.embedding)
    others = settings.model_dump(exclude={"embedding", "ignore"})
    return fingerprint("encoder", 1, embedding, others, *columns)


def encoder_key(recipe: str, bag_keys: Array) -> str:
    """Return the key of the encoder that is fitted to some bags."""
    name = fingerprint(recipe, hashable_bags(bag_keys), _AUTO_REVISION)
    return f"{ENCODERS}/{_versioned('survey', name)}"


def frozen_encoder_key(recipe: str) -> str:
    """Return the key of the document that names the encoder that is frozen for a recipe."""
    return f"{FROZEN_ENCODERS}/{_versioned('embed', recipe)}.json"


def view_folders(encoder: Encoder, versioned: bool = True) -> dict[str, str]:
    """Return the folder of each view's embeddings, by view name.

    Records that store no folders were all written at the first versions, and are not `versioned`.
    """
    folders, encoder = {}, replace(encoder, observed=None)
    for view_name in encoder.views:
        name = fingerprint(1, *records.describe_encoder(encoder.subset([view_name])))
        folders[view_name] = f"{EMBEDDINGS}/{_versioned('embed', name) if versioned else name}"
    return folders


def piece_key(folder: str, bag_keys: Array, arrays: Mapping[str, Array], preferred: bool) -> str:
    """Return the key of a piece of embeddings. A `preferred` one sorts before the others."""
    name = fingerprint(hashable_bags(bag_keys), [array.dtype.name for array in arrays.values()])
    return f"{folder}/{_PREFERRED * preferred}{name}"


def is_preferred(piece: str) -> bool:
    """Return whether a piece was written so that some bags, such as landmarks, are read at once."""
    return piece.rpartition("/")[2].startswith(_PREFERRED)


def spaces_folder(recipe: str) -> str:
    """Return the folder of the spaces that were chosen under a recipe."""
    return f"{SPACES}/{_versioned('search', recipe)}"


def space_name(encoder: Encoder, geometry: Geometry, versioned: bool = True) -> str:
    """Fingerprint a space. `versioned` is as for `view_folders`."""
    name = fingerprint(*records.describe_space(replace(encoder, observed=None), geometry))
    return _versioned("search", name) if versioned else name


def search_basis(bag_keys: Array, labels: Labels, effort: float) -> str:
    """Fingerprint the bags and labels that a search chooses from."""
    return fingerprint(
        hashable_bags(bag_keys), labels.matrix, effort, _AUTO_REVISION, *_design(labels)
    )


def tunings_folder(space: str) -> str:
    """Return the folder of the tunings that were chosen for a space."""
    return f"{TUNINGS}/{space}"


def tuning_key(
    space: str, targets: Sequence[Target], fit_intercept: bool, fixed: Sequence[object]
) -> str:
    """Return the key of a tuning, for the kernel, length scale and ridge that the user `fixed`."""
    kinds = [(target.name, bool(target.classes)) for target in targets]
    return f"{tunings_folder(space)}/{fingerprint(kinds, fit_intercept, fixed)}.json"


def evidence_prefix(space: str, basis: str) -> str:
    """Return the prefix of the keys of the evidence for choices that were made on a `basis`."""
    return f"{EVIDENCE}/{fingerprint(space, basis)}"


def seen_key(prefix: str, targets: Sequence[str]) -> str:
    """Return the key, under an `evidence_prefix`, of the record of the bags that had `targets`."""
    return f"{prefix}-bags-{fingerprint(list(targets))}"


def seen_keys(store: Store, prefix: str) -> list[str]:
    """Return the keys of the records of labelled bags under an `evidence_prefix`."""
    return [key for key in store.children(EVIDENCE) if key.startswith(f"{prefix}-bags-")]


def columns_keys(store: Store, prefix: str) -> list[str]:
    """Return the keys of the records of columns under an `evidence_prefix`, the newest last."""
    return [key for key in store.children(EVIDENCE) if key.startswith(f"{prefix}-columns-")]


def next_columns_key(store: Store, prefix: str, arrays: Mapping[str, Array]) -> str:
    """Return the key that makes some arrays the newest record of columns under a prefix."""
    numbers = [int(key.split("-")[-2]) for key in columns_keys(store, prefix)]
    return f"{prefix}-columns-{max(numbers, default=0) + 1:08d}-{fingerprint(arrays)}"


def advice_key(
    encoder: Encoder, bag_keys: Array, labels: Labels, n_labelled: int, settings: Document
) -> str:
    """Return the key of the advice that is measured on a sample of `n_labelled` bags."""
    record = records.describe_encoder(encoder)
    name = fingerprint(1, *record, *_labelled(bag_keys, labels), n_labelled, settings)
    return f"{ANALYSES}/advice-{_versioned('search', name)}.json"


def gram_name(space: str, dtype: str) -> str:
    """Return the name of the folders that hold a space's tiles and layouts in one precision."""
    return f"{_versioned('gram', space)}-{dtype}"


def block_name(bag_keys: Array) -> str:
    """Fingerprint the bags of one block of the Gram matrix."""
    return fingerprint(hashable_bags(bag_keys))[:20]


def tiles_folder(gram: str) -> str:
    """Return the folder of a Gram matrix's tiles."""
    return f"{TILES}/{gram}"


def layouts_folder(gram: str) -> str:
    """Return the folder of a Gram matrix's layouts."""
    return f"{LAYOUTS}/{gram}"


def tile_key(gram: str, row_block: str, column_block: str) -> str:
    """Return the key of the tile between two named blocks."""
    return f"{tiles_folder(gram)}/{row_block}-{column_block}"


def next_layout_key(store: Store, gram: str, blocks: Sequence[str]) -> str:
    """Return the key that makes a layout of named blocks the newest of its Gram matrix."""
    return next_in_sequence(store, layouts_folder(gram), fingerprint(blocks))


def solution_key(
    gram: str, blocks: Sequence[str], kernel: Kernel, support: Array, systems: Sequence[Any]
) -> str:
    """Return the key of the solver's checkpoint for some systems on one kernel matrix."""
    matrix = (gram, blocks, kernel.name, kernel.length_scale, support)
    return f"{SOLUTIONS}/{_versioned('solve', fingerprint(matrix, systems))}"


def patch_key(
    space: str, bag_keys: Array, labels: Labels, kernel: Kernel, shifts: Array, fit_intercept: bool
) -> str:
    """Return the key of the solution on one patch's bags, at nλ = `shifts`."""
    problem = (
        *_labelled(bag_keys, labels),
        kernel.name,
        kernel.length_scale,
        shifts,
        fit_intercept,
    )
    return f"{SOLUTIONS}/patch-{_versioned('solve', fingerprint(space, *problem))}"


def fit_request(recipe: str, bag_keys: Array, labels: Labels, settings: RegressionSettings) -> str:
    """Fingerprint the labelled bags and every setting that can change a fit's answer."""
    relevant = settings.model_dump(
        exclude={"max_iterations", "preconditioner_rank"}, exclude_defaults=True
    )
    return _versioned("solve", fingerprint(*_labelled(bag_keys, labels), recipe, relevant))


def _labelled(bag_keys: Array, labels: Labels) -> tuple[Any, ...]:
    targets = [(target.name, target.classes) for target in labels.targets]
    return hashable_bags(bag_keys), labels.matrix, targets, *_design(labels)


def _design(labels: Labels) -> list[Array]:
    """Return what stands for any groups, weights and times, however the groups are numbered."""
    design = labels.design
    groups = None if design.groups is None else design.units(len(design.groups))
    return [array for array in (groups, design.weights, design.times) if array is not None]


def _versioned(stage: str, name: str) -> str:
    """Chain the versions of the stages up to `stage` into a fingerprint.

    First versions leave it as it is, so that a study keeps its checkpoints until one is raised.
    """
    stages = list(STAGE_VERSIONS.items())[: list(STAGE_VERSIONS).index(stage) + 1]
    raised = {earlier: version for earlier, version in stages if version > 1}
    return fingerprint(name, raised) if raised else name
