"""T5, BART and Whisper on the fast path, against transformers' own loop on the CPU."""

import copy
import shutil
import subprocess
import wave

import pytest
import torch
import torchwick
import transformers

from tests.support.helpers import DEVICE, assert_same, moved, stat

VOCABULARY = 120
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 2}
LIKE_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 3, "num_decoder_layers": 2, "num_heads": 4} | TOKENS
LIKE_BART = {
    **{"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "init_std": 0.3, "bos_token_id": 3},
    **{
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("attention_heads", 2), ("ffn_dim", 64))
    },
} | TOKENS
FAMILIES = {"T5": LIKE_T5, "UMT5": LIKE_T5, "Bart": LIKE_BART, "Marian": LIKE_BART, "Pegasus": LIKE_BART}


def text_model(family):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**FAMILIES[family])
    return transformers.AutoModelForSeq2SeqLM.from_config(config).eval()


def sources(*lengths):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": torch.randint(4, VOCABULARY, mask.shape) * mask, "attention_mask": mask}


def whisper():
    """Its last 31 tokens are times."""
    torch.manual_seed(0)
    ends = {"eos_token_id": 80, "pad_token_id": 80, "bos_token_id": 80, "decoder_start_token_id": 81}
    sizes = {"num_mel_bins": 8, "max_source_positions": 30, "max_target_positions": 64, "begin_suppress_tokens": None}
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**LIKE_BART | ends | sizes)).eval()
    model.generation_config = transformers.GenerationConfig(
        **ends,
        **{"max_length": 24, "suppress_tokens": [5, *range(81, 88)], "begin_suppress_tokens": [6, 80]},
        **{"no_timestamps_token_id": 88, "max_initial_timestamp_index": 4, "prev_sot_token_id": 86},
        **{"is_multilingual": True, "lang_to_id": {"<|en|>": 82, "<|de|>": 83}, "task_to_id": {"transcribe": 84}},
    )
    return model


def both(model):
    return model, torchwick.optimize(copy.deepcopy(model))


def compare(models, inputs, **options):
    expected = models[0].generate(**inputs, **options)
    actual = models[1].generate(**moved(inputs, DEVICE), **options)
    if isinstance(expected, torch.Tensor):
        return assert_same(actual, expected)
    assert type(actual) is type(expected)
    for name in expected.keys() & {"sequences", "scores", "logits"}:
        assert_same(actual[name], expected[name], 1e-3)
    return actual, expected


@pytest.mark.slow_except("T5", "Bart")
@pytest.mark.parametrize("family", FAMILIES)
def test_scores_equal_the_cpus_for_padded_sources_of_several_lengths(family):
    models, options = both(text_model(family)), {"output_scores": True, "output_logits": True}
    for inputs in (sources(9, 5), sources(3, 14)):
        results = compare(models, inputs, min_new_tokens=6, max_new_tokens=6, return_dict_in_generate=True, **options)
    ours, theirs = (
        next(each for each in result.values() if isinstance(each, transformers.Cache)) for result in results
    )
    for layers in zip(ours, theirs, strict=True):
        assert_same(*([each for each in layer if each is not None] for layer in layers), 1e-3)


def test_position_biases_follow_a_growing_cache(monkeypatch):
    monkeypatch.setattr("torchwick._decoding.contiguous.SETTINGS", {"few_keys": 16})
    monkeypatch.setattr("torchwick._decoding.generation._SLOTS_AHEAD", 0)
    options = {"min_new_tokens": 40, "max_new_tokens": 40, "return_dict_in_generate": True, "output_logits": True}
    compare(both(text_model("T5")), sources(70), **options)


def test_a_step_takes_few_dispatches_and_a_forced_start_is_honoured():
    models, inputs = both(text_model("Bart")), sources(7)
    counts = []
    for length in (4, 4, 14):
        before = stat("dispatches")
        compare(models, inputs, min_new_tokens=length, max_new_tokens=length, forced_bos_token_id=9)
        counts.append(stat("dispatches") - before)
    assert counts[2] - counts[1] <= 10 * 50


def test_a_mask_with_holes_takes_transformers_loop():
    inputs = sources(8)
    inputs["attention_mask"][0, 3] = 0
    with pytest.warns(torchwick.SlowLoopWarning, match="mask hides more than padding"):
        compare(both(text_model("Bart")), inputs, max_new_tokens=3)


@pytest.mark.parametrize("timestamps", [False, True])
def test_whisper_detects_the_language_and_transcribes(timestamps):
    options = {"return_dict_in_generate": True, "output_scores": True, "force_unique_generate_call": True}
    compare(both(whisper()), {"input_features": torch.randn(2, 8, 60)}, return_timestamps=timestamps, **options)


def test_whisper_follows_long_sounds_with_their_earlier_text():
    mask = (torch.arange(170) < torch.tensor([[170], [130]])).long()
    checks = {"no_speech_threshold": 0.9, "logprob_threshold": -20.0, "temperature": 0.0}
    inputs = {"input_features": torch.randn(2, 8, 170), "attention_mask": mask}
    compare(both(whisper()), inputs, return_timestamps=True, condition_on_prev_tokens=True, language="en", **checks)


@pytest.mark.parametrize("make", [whisper, lambda: text_model("Bart")], ids=["whisper", "bart"])
def test_load_keeps_the_encoder_and_the_commands_refuse_it(make, tmp_path, command):
    (model := make()).save_pretrained(tmp_path)
    loaded = torchwick.load(tmp_path)
    assert type(loaded) is type(model)
    assert_same(list(loaded.state_dict().values()), list(model.state_dict().values()), 0)
    with pytest.raises(SystemExit, match="encoder-decoder"):
        command("generate", tmp_path, "hello")
    with pytest.raises(TypeError, match="cache_dtype takes a transformers causal LM"):
        torchwick.optimize(model, cache_dtype="q8_0")


@pytest.mark.slow
@pytest.mark.real_checkpoint
def test_the_trained_flan_t5_gives_the_cpus_text():
    name = "google/flan-t5-small"
    models = transformers.AutoModelForSeq2SeqLM.from_pretrained(name), torchwick.load(name)
    texts = ["Translate to German: The house is wonderful.", "Answer the question. What is the capital of France?"]
    compare(models, dict(torchwick.load_tokenizer(name)(texts, return_tensors="pt", padding=True)), max_new_tokens=20)


@pytest.mark.slow
@pytest.mark.real_checkpoint
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="it needs espeak-ng to speak")
def test_the_trained_whisper_gives_the_cpus_text_for_a_long_sound(tmp_path):
    name, text = "openai/whisper-tiny", "The lighthouse stands on a rock. Every evening, the keeper climbs the stairs. "
    subprocess.run(["espeak-ng", "-s", "140", "-w", tmp_path / "speech.wav", text], check=True)
    with wave.open(str(tmp_path / "speech.wav")) as file:
        spoken = torch.frombuffer(bytearray(file.readframes(file.getnframes())), dtype=torch.int16) / 2**15
        spoken = torch.nn.functional.interpolate(spoken[None, None], scale_factor=16_000 / file.getframerate())[0, 0]
    processor, sound = torchwick.load_processor(name), torch.cat([spoken, torch.zeros(24 * 16_000), spoken]).numpy()
    options = {"truncation": False, "padding": "longest", "return_attention_mask": True, "return_tensors": "pt"}
    inputs = dict(processor(sound, sampling_rate=16_000, **options))
    expected = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name).generate(**inputs, return_timestamps=True)
    assert_same(torchwick.load(name).generate(**moved(inputs, DEVICE), return_timestamps=True), expected)
    assert processor.decode(expected[0]).count("Lighthouse") == 2
