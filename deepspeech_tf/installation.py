"""What to say when a package is absent, as TensorFlow is from the slim installation."""


def not_installed(error: ModuleNotFoundError) -> str:
    return (
        f"This needs the full installation of deepspeech-tf, and {error.name} is not installed. Run `pip install .` in "
        "the checkout, or install its wheel or git URL. Without TensorFlow, `transcribe`, `evaluate` and `align` take "
        "only a folder that `export` wrote."
    )
