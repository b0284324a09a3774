"""The stages that fit the encoder and embed the bags."""
