"""The networks: `family.py` is the contract, `families/` has one module for each, `layers.py` their shared parts."""
