"""Lists of clips with their transcripts: reading, writing and checking them."""
