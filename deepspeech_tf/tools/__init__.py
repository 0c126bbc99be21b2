"""What helps with training: the doctor, the speed test, the report and the search for settings."""
