"""Is the GPU usable, and if not, why. Probes return data, rules turn it into findings."""
