"""Options: their one definition, and reading them from YAML and flags.

They keep DeepSpeech's names and defaults. A section's docstring is its heading in `--help` and in the flag reference.
"""
