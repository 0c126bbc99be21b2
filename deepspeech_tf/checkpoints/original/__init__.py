"""The checkpoints and model files of DeepSpeech and Coqui STT."""
