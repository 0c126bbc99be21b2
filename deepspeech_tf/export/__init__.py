"""Models for deployment: the streaming `.tflite`, the SavedModel and the model card."""
