"""The input pipeline: which clips make a batch, and getting their features to the device in time."""
