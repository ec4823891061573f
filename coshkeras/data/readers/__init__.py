"""One reader for each kind of source. Each returns a `RawDataset`."""
