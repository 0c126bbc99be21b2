"""Writes the tiny random models in this folder, and what Transformers computes with each: python make.py

It needs torch and transformers, which the tests do not. They were made with Transformers 5.27.1.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import soundfile
import torch
import transformers as hf
from safetensors.torch import save_file

HERE = Path(__file__).resolve().parent
LAYERS = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 24}
CONVOLUTIONS = {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 4}
PRE_NORM = {"do_stable_layer_norm": True, "feat_extract_norm": "layer", "conv_bias": True}
ENGLISH = {
    token: index for index, token in enumerate(["<pad>", "<s>", "</s>", "<unk>", *"|ETAONIHSRDLUMWCFGYPBVK'XJQZ"])
}
RUSSIAN = {token: index for index, token in enumerate(["<pad>", "<s>", "</s>", "<unk>", *"|данет"])}
BLANK_LAST = {token: index for index, token in enumerate([*"|abcdefghijklmnopqrstuvwxyz'", "[UNK]", "[PAD]"])}


def randomised(model):
    """Also the norms and biases, which start as ones and zeros."""
    for name, weight in model.named_parameters():
        scale = 0.2 if weight.ndim == 1 else weight[0].numel() ** -0.5
        weight.data = torch.randn_like(weight) * scale + (weight.ndim == 1 and name.endswith("weight"))
    return model.eval()


def write(name, model, extractor, outputs, vocabulary=None, **saving):
    folder = HERE / name
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder, **saving)
    (folder / "generation_config.json").unlink(missing_ok=True)
    extractor.save_pretrained(folder)
    if vocabulary:
        (folder / "vocab.json").write_text(json.dumps(vocabulary, ensure_ascii=False))
    inputs = extractor(np.load(HERE / "speech.npy") / np.float32(32768), sampling_rate=16000, return_tensors="pt")
    with torch.no_grad():
        np.save(folder / "expected.npy", outputs(inputs)[0].numpy())
    return folder


def to_bin(folder, model, old):
    """As models were published before safetensors, and with `old`, before PyTorch 1.6."""
    weights = model.state_dict()
    if old:
        for new_name, old_name in (("original0", "weight_g"), ("original1", "weight_v")):
            [key] = [key for key in weights if key.endswith(new_name)]
            weights[key.replace(f"parametrizations.weight.{new_name}", old_name)] = weights.pop(key)
    (folder / "model.safetensors").unlink()
    torch.save(weights, folder / "pytorch_model.bin", _use_new_zipfile_serialization=not old)


def main():
    torch.manual_seed(0)
    speech, _ = soundfile.read(HERE.parents[1] / "data/en/audio/test-000.opus", dtype="int16")
    # All of the tiny Whisper's window. It ends in silence, as every clip that is shorter than the window does.
    np.save(HERE / "speech.npy", np.pad(np.resize(speech[3000:], 31700), (0, 300)))
    waveform, banks = hf.Wav2Vec2FeatureExtractor(), hf.SeamlessM4TFeatureExtractor()

    sizes = {"d_model": 16, "encoder_layers": 4, "encoder_attention_heads": 2, "encoder_ffn_dim": 24}
    decoder = {"decoder_layers": 1, "decoder_attention_heads": 1, "decoder_ffn_dim": 4, "max_target_positions": 4}
    tokens = {"vocab_size": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "decoder_start_token_id": 1}
    config = hf.WhisperConfig(**sizes, **decoder, **tokens, max_source_positions=100, begin_suppress_tokens=None)
    model = randomised(hf.WhisperForConditionalGeneration(config))
    write("whisper", model, hf.WhisperFeatureExtractor(chunk_length=2), lambda x: model.model.encoder(**x)[0])

    model = randomised(hf.Wav2Vec2BertModel(hf.Wav2Vec2BertConfig(**LAYERS)))
    write("w2v-bert", model, banks, lambda x: model(**x)[0])

    config = hf.Wav2Vec2BertConfig(**LAYERS, add_adapter=True, vocab_size=len(BLANK_LAST), pad_token_id=29)
    model = randomised(hf.Wav2Vec2BertForCTC(config))
    write("w2v-bert-ctc", model, banks, lambda x: model(**x).logits, BLANK_LAST)

    model = randomised(hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**LAYERS, **CONVOLUTIONS, vocab_size=len(ENGLISH))))
    to_bin(write("wav2vec2-ctc", model, waveform, lambda x: model(**x).logits, ENGLISH), model, old=False)

    quantizer = {"codevector_dim": 4, "proj_codevector_dim": 4, "num_codevectors_per_group": 2}
    model = randomised(hf.Wav2Vec2ForPreTraining(hf.Wav2Vec2Config(**LAYERS, **CONVOLUTIONS, **PRE_NORM, **quantizer)))
    to_bin(write("xls-r", model, waveform, lambda x: model.wav2vec2(**x)[0]), model, old=True)

    model = randomised(hf.HubertModel(hf.HubertConfig(**LAYERS, **CONVOLUTIONS, feat_proj_layer_norm=False)))
    raw = hf.Wav2Vec2FeatureExtractor(do_normalize=False)
    write("hubert", model.bfloat16(), raw, lambda x: model.float()(**x)[0], max_shard_size="8KB")

    config = hf.Wav2Vec2Config(**LAYERS, **CONVOLUTIONS, **PRE_NORM, adapter_attn_dim=4, vocab_size=len(ENGLISH))
    model = randomised(hf.Wav2Vec2ForCTC(config))
    folder = write("mms", model, waveform, lambda x: model(**x).logits, {"eng": ENGLISH, "rus": RUSSIAN})
    (folder / "tokenizer_config.json").write_text(json.dumps({"target_lang": "eng"}))
    (folder / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\nA tiny model of random weights.\n")
    adapters = {name: torch.randn_like(value) / 4 for name, value in model._get_adapters().items()}
    adapters |= {name: adapters[name][: len(RUSSIAN)].clone() for name in ("lm_head.weight", "lm_head.bias")}
    save_file(adapters, folder / "adapter.rus.safetensors", {"format": "pt"})
    model = hf.Wav2Vec2ForCTC.from_pretrained(folder, target_lang="rus", ignore_mismatched_sizes=True).eval()
    with torch.no_grad():
        inputs = waveform(np.load(HERE / "speech.npy") / np.float32(32768), sampling_rate=16000, return_tensors="pt")
        np.save(folder / "expected-rus.npy", model(**inputs).logits[0].numpy())


def published():
    """Some channels of what three real models give. Whisper's reference takes nothing but 30 s."""
    speech, results = np.load(HERE / "speech.npy") / np.float32(32768), {}
    for name in ("openai/whisper-tiny", "facebook/wav2vec2-base-960h", "facebook/w2v-bert-2.0"):
        model = hf.AutoModel.from_pretrained(name).eval()
        inputs = hf.AutoFeatureExtractor.from_pretrained(name)(speech, sampling_rate=16000, return_tensors="pt")
        with torch.no_grad():
            results[name] = (model.encoder if "whisper" in name else model)(**inputs)[0][0, :99, :32].numpy()
    np.savez(HERE / "published.npz", **results)


if __name__ == "__main__":
    main()
    published()
