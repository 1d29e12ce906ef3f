"""Embeddings map item ids to vectors, on the input side and on the candidate side."""
