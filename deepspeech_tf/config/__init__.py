"""Options: their one definition, and reading them from YAML and flags."""
