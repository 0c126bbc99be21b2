"""`audit`: find the clips of a corpus whose transcripts are wrong."""
