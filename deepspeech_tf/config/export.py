"""The options of export, under the names that DeepSpeech and Coqui STT gave them."""

from dataclasses import dataclass

from deepspeech_tf.config.option import option

LARGE_ENCODER_WEIGHTS = 50_000_000  # TensorFlow's formats take minutes and many times the model's memory to write
_BY_DEFAULT = f"Default: yes, except for a pretrained encoder of over {LARGE_ENCODER_WEIGHTS // 10**6} M weights."


@dataclass(frozen=True)
class ExportOptions:
    """Export"""

    export_dir: str = option("", "Write the model into this folder, as ONNX and in the formats below.", path=True)
    export_onnx: bool = option(True, "Write model.onnx and its files, which transcribe and sherpa-onnx run.")
    export_tflite: bool | None = option(
        None, f"Write the .tflite. The old clients load that of DeepSpeech 1 on MFCCs. {_BY_DEFAULT}"
    )
    export_savedmodel: bool | None = option(
        None, f"Write the SavedModel, for TensorFlow and TensorFlow Serving. {_BY_DEFAULT}"
    )
    export_quantize: bool = option(
        True, "Store the weights of model.onnx and the .tflite in 8 bits. False: float32, 4 times larger."
    )
    export_max_cer_rise: float = option(
        0.5, "model.onnx stays float32 if 8 bits raise the dev set's CER by more points than this.", minimum=0
    )
    export_zip: bool = option(False, "Also pack the .tflite, the model card and --scorer_path into <export_dir>.zip.")
    export_file_name: str = option("output_graph", "Name of the .tflite and the SavedModel, without an extension.")
    remove_export: bool = option(
        False, "Overwrite whatever has the export's names. Otherwise an earlier model moves to earlier-export-N."
    )
    n_steps: int = option(
        16,
        "Frames that the old clients' .tflite takes in one call. More are faster but add delay.",
        minimum=1,
        maximum=512,
    )
    export_beam_width: int = option(500, "Beam width that clients use unless told otherwise.", minimum=1)
    export_batch_size: int = option(
        1, "clients feed the .tflite one stream, and the SavedModel takes any batch size.", no_effect=True
    )
    export_author_id: str = option("author", "Model card: the author. Part of the card's file name.")
    export_model_name: str = option("model", "Model card: the model's name. Part of the file name.")
    export_model_version: str = option("0.0.1", "Model card: the model's version. Part of the file name.")
    export_contact_info: str = option("", "Model card: how to reach the author.")
    export_license: str = option("", "Model card: the licence, as an SPDX identifier.")
    export_language: str = option("", "Model cards and .tflite: the language, as a tag such as de-Latn-DE.")
    export_min_ds_version: str = option(
        "", "Model card: the oldest client that fits.", aliases=("export_min_stt_version",)
    )
    export_max_ds_version: str = option(
        "", "Model card: the newest client that fits.", aliases=("export_max_stt_version",)
    )
    export_description: str = option("", "Model card: free text, in Markdown.")
