"""The keys under which a study stores everything."""

from distreg_storage import lease

VERSIONS = "versions"
CATALOGS = "catalogs"
SHARDS = "shards"
MODELS = "models"
FITS = "fits"
PIN = "pin.json"
ENCODERS = "encoders"
SPACES = "spaces"
TUNINGS = "tunings"
EMBEDDINGS = "embeddings"
LAYOUTS = "layouts"
TILES = "tiles"
SOLUTIONS = "solutions"
ANALYSES = "analyses"
DERIVED = (ENCODERS, SPACES, TUNINGS, EMBEDDINGS, LAYOUTS, TILES, SOLUTIONS, ANALYSES)
NOTES = "notes"
FOLDERS = (VERSIONS, CATALOGS, SHARDS, MODELS, FITS, *DERIVED, NOTES, lease.FOLDER)
