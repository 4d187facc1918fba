"""Beam search and sampling. Both access a network only through `decoder.Decoder`."""
