"""Building blocks for networks over packed batches."""
