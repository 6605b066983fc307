"""transcribe, and chat with audio, on real engines."""

import json
import re
import shutil

import numpy as np
import pytest
import soundfile
import soxr
from conftest import fetch
from support import MODEL, ROOT, run_real_engine

pytestmark = pytest.mark.model
WHISPER = "openai/whisper-tiny"
SAID = {"garden.ogg": "roses in the garden", "harbor.mp3": "early in the morning", "winter.flac": "in many years"}


def samples_of(name):
    return soxr.resample(*soundfile.read(ROOT / "examples/recordings" / name, dtype="float32"), 16000)


def words(text):
    return " ".join(re.findall(r"\w+", text.lower()))


@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=[pytest.mark.ray, pytest.mark.slow])])
def test_whisper_says_what_its_pipeline_says_and_all_of_a_long_recording(project, request, engine):
    from transformers import pipeline

    shutil.copytree(ROOT / "examples/recordings", project.path, dirs_exist_ok=True)
    spread = [part for name in SAID for part in (samples_of(name), np.zeros(14 * 16000, "float32"))][:-1]
    soundfile.write("long.wav", soxr.resample(np.concatenate(spread), 16000, 44100), 44100)
    rows = [{"audio": name} for name in (*SAID, "long.wav")]
    rows += [{"audio": "harbor.mp3", "before": "the grey harbour of the colourful neighbourhood"}]
    rows += [{"audio": "harbor.mp3", "before": "word " * 300}]
    prompt = "{% if before %}{{ before }}{% endif %}"
    project.write(rows, model=WHISPER, task="transcribe", prompt=prompt, engine=engine, max_error_rate=1)
    if engine == "vllm":
        request.getfixturevalue("vllm")
        run_real_engine(project, engine, max_model_len=448)
    else:
        project.run_without_ray()
    *short, long, prompted, overlong = project.exported()

    reference = pipeline("automatic-speech-recognition", model=WHISPER)
    for name, row in zip(SAID, short, strict=True):
        assert row["generated_text"] == reference(samples_of(name), generate_kwargs={"num_beams": 1})["text"].strip()
        assert SAID[name] in words(row["generated_text"])
    assert re.search(".*".join(SAID.values()), words(long["generated_text"])) and long["audio_seconds"] > 30
    assert "harbour" in prompted["generated_text"] and overlong["error"]["kind"] == "too_long"


def test_the_example_from_init_to_a_report(project, examples, quick_cli, model):
    quick_cli("init", "--input", "recordings")
    assert (project.job.task, project.job.prompt) == ("transcribe", None)
    assert "[audio]" in quick_cli("check", "transcribe.yaml")
    assert "no language 'english'" in quick_cli("check", "transcribe.yaml", "--set", "language=english", code=2)
    assert "needs a Whisper model" in quick_cli("check", "transcribe.yaml", "--model", MODEL, code=2)
    quick_cli("run", "transcribe.yaml", "--limit", 2, "--set", "language=en", "--max-tokens", 2)
    assert [row["finish_reason"] for row in project.exported("runs/transcribe.trial")] == ["length"] * 2
    quick_cli("report", "runs/transcribe.trial", "report.html")
    assert "It was" in (project.path / "report.html").read_text()


@pytest.fixture
def audio_model(project, model):
    """Qwen2-Audio's architecture, tiny and with random weights."""
    import torch
    import transformers
    from safetensors.torch import load_file, save_file

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"]})
    extractor = transformers.AutoFeatureExtractor.from_pretrained(fetch(WHISPER, "transcribe"))
    processor = transformers.Qwen2AudioProcessor(extractor, tokenizer)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Qwen2AudioConfig(
        audio_config={"d_model": 128, "encoder_layers": 1, "encoder_attention_heads": 2, "num_mel_bins": 80},
        text_config=sizes | {"model_type": "qwen2", "num_hidden_layers": 1, "vocab_size": len(tokenizer)},
        audio_token_index=tokenizer.convert_tokens_to_ids("<|AUDIO|>"),
    )
    torch.manual_seed(0)
    made = transformers.Qwen2AudioForConditionalGeneration(config).eval()
    made.save_pretrained(project.path / "model")
    processor.save_pretrained(project.path / "model")
    weights = load_file(file := project.path / "model/model.safetensors")  # transformers saves them under other names.
    save_file({name.replace(".model.model.", ".model."): each for name, each in weights.items()}, file)
    return made, processor


@pytest.mark.ray
@pytest.mark.slow
def test_vllm_hears_what_transformers_hears_in_a_chat(project, vllm, audio_model):
    import torch

    made, processor = audio_model
    shutil.copytree(ROOT / "examples/recordings", project.path, dirs_exist_ok=True)
    soundfile.write("long.wav", np.zeros(31 * 16000), 16000)
    rows = [{"audio": name} for name in (*SAID, "long.wav")]
    sampling = {"temperature": 0, "max_tokens": 1, "logprobs": 1}
    project.write(rows, model="model", prompt="Who?", audio_column="audio", sampling=sampling, max_error_rate=1)
    run_real_engine(project, "vllm", max_model_len=1024)
    *short, long = project.exported()
    assert long["error"]["kind"] == "too_long", json.dumps(long)
    for name, row in zip(SAID, short, strict=True):
        content = [{"type": "audio"}, {"type": "text", "text": "Who?"}]
        text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        inputs = processor(text=text, audio=[samples_of(name)], sampling_rate=16000, return_tensors="pt")
        with torch.no_grad():
            best = made(**inputs).logits[0, -1].log_softmax(-1).max()
        assert row["num_input_tokens"] == inputs.input_ids.shape[1]
        assert row["logprobs"][0]["logprob"] == pytest.approx(float(best), abs=1e-3)
