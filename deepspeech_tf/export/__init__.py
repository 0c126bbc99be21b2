"""Models for deployment: the `.tflite`, the SavedModel and the model card."""
