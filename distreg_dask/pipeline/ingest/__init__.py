"""The stage that turns files into shards and a new version of the data."""
