"""The stored form of everything: schemas, and the only code that touches HDF5."""
