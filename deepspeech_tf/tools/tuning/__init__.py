"""Choosing settings on the dev set: training options by trials, and a scorer's weights."""
