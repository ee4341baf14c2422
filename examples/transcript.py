"""Prints what is said in a sound file, with its times. transformers reads the file with ffmpeg."""

import argparse

import torchwick
import transformers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a hub name or a folder, such as openai/whisper-tiny")
parser.add_argument("sound")
options = parser.parse_args()

model, processor = torchwick.load(options.model), torchwick.load_processor(options.model)
transcribe = transformers.pipeline(
    "automatic-speech-recognition", model, tokenizer=processor.tokenizer, feature_extractor=processor.feature_extractor
)
for chunk in transcribe(options.sound, return_timestamps=True, generate_kwargs={"num_beams": 1})["chunks"]:
    print(f"{chunk['timestamp'][0]:7.2f} {chunk['text'].strip()}")
