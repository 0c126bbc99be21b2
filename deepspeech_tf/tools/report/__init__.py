"""The record of one run, or several -> one HTML page that needs no other file and runs no script."""
