#!/bin/sh
# Streams one reply from the model named by $MODEL.
set -eu
stand_in=HuggingFaceTB/SmolLM2-135M-Instruct
question='In two sentences, why is the sky blue?'

if [ ! -d "$MODEL" ] && ! .venv/bin/hf download --quiet -- "$MODEL" config.json >/dev/null 2>&1; then
  echo "The hub does not serve $MODEL here, so this demo uses $stand_in." >&2
  MODEL=$stand_in
fi
echo "> $question"
exec .venv/bin/torchwick generate --max-new-tokens 80 -- "$MODEL" "$question"
