"""Embeddings and reranking, against transformers and sentence-transformers on the CPU."""

import gguf
import pytest
import requests
import torch
import transformers
from vllm.config import PoolerConfig

from tests.serving.requests_to import PROMPTS, serve
from tests.support.checkpoints_on_disk import WORD, byte_tokenizer, saved, saved_as_gguf
from tests.support.helpers import assert_same, stat, tiny_model

TEXTS = ["Paris is the capital of France.", "Bread needs flour, water, salt and a good deal of time.", "No."]
QUESTION = "What is the capital of France?"


@pytest.mark.parametrize("source", ["checkpoint", pytest.param("gguf", marks=pytest.mark.slow)])
def test_a_decoder_embeds_with_its_last_token(engine, source, tmp_path):
    model = tiny_model("Qwen3", vocab_size=258).requires_grad_(False)
    path = saved_as_gguf(tmp_path / "a.gguf", model) if source == "gguf" else saved(tmp_path, model)
    with engine(path, runner="pooling", skip_tokenizer_init=False) as llm:
        torch.webgpu.reset_stats()
        results = llm.embed([{"prompt_token_ids": each} for each in PROMPTS], use_tqdm=False)
    last = torch.cat([model.model(torch.tensor([each]))[0][:, -1] for each in PROMPTS])
    assert_same(torch.tensor([each.outputs.embedding for each in results]), torch.nn.functional.normalize(last), 1e-4)
    assert stat("dispatches") > 0


@pytest.mark.parametrize("pooling", ["MEAN", *(pytest.param(each, marks=pytest.mark.slow) for each in ("CLS", "LAST"))])
def test_an_embedders_gguf_file_brings_its_pooling_and_its_end_token(engine, pooling, tmp_path):
    def adjust(writer):
        writer.add_pooling_type(gguf.PoolingType[pooling])
        writer.add_eos_token_id(WORD)
        writer.add_add_eos_token(True)
        writer.add_add_space_prefix(False)

    model = tiny_model("Qwen3", vocab_size=258).requires_grad_(False)
    path = saved_as_gguf(tmp_path / "a.gguf", model, adjust=adjust)
    with engine(path, skip_tokenizer_init=False, max_num_batched_tokens=128) as llm:
        results = llm.embed(words := ["Paris", "Bread" * 20], use_tqdm=False)
    states = [model.model(torch.tensor([[*each.encode(), WORD]]))[0][0] for each in words]
    pooled = torch.stack([{"MEAN": each.mean(0), "CLS": each[0], "LAST": each[-1]}[pooling] for each in states])
    assert_same(torch.tensor([each.outputs.embedding for each in results]), torch.nn.functional.normalize(pooled), 1e-4)


@pytest.mark.slow
def test_a_decoder_reranks_by_two_tokens_logits(engine, tmp_path):
    model, tokenizer = tiny_model("Qwen3", vocab_size=258).requires_grad_(False), byte_tokenizer()
    overrides = {"architectures": ["Qwen3ForSequenceClassification"], "classifier_from_token": ["n", "y"]}
    options = {"hf_overrides": overrides | {"is_original_qwen3_reranker": True}, "skip_tokenizer_init": False}
    with engine(saved(tmp_path, model, tokenizer), runner="pooling", **options) as llm:
        scores = [each.outputs.score for each in llm.score(QUESTION, TEXTS, use_tqdm=False)]
    logits = torch.cat([model(**tokenizer(QUESTION + each, return_tensors="pt")).logits[:, -1] for each in TEXTS])
    assert_same(torch.tensor(scores), logits[:, tokenizer.convert_tokens_to_ids(["n", "y"])].softmax(1)[:, 1], 1e-4)


def test_an_encoder_reads_each_text_whole_and_apart(engine, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=258, initializer_range=0.2, **sizes)).eval()
    options = {"pooler_config": PoolerConfig(pooling_type="MEAN", use_activation=False), "max_num_batched_tokens": 128}
    with engine(saved(tmp_path, model), runner="pooling", skip_tokenizer_init=False, **options) as llm:
        results = llm.embed([{"prompt_token_ids": each} for each in PROMPTS], use_tqdm=False)
    means = torch.cat([model(torch.tensor([each]))[0].detach().mean(1) for each in PROMPTS])
    assert_same(torch.tensor([each.outputs.embedding for each in results]), means, 1e-4)


@pytest.mark.slow
@pytest.mark.real_checkpoint
def test_minilm_matches_sentence_transformers():
    import sentence_transformers

    name = "sentence-transformers/all-MiniLM-L6-v2"
    with serve(name, "--dtype", "float32", "--max-num-batched-tokens", 256) as server:
        reply = server.wait().client.embeddings.create(model=name, input=TEXTS)
        assert server.ranks()[0]["dispatches"] > 0
    expected = sentence_transformers.SentenceTransformer(name, device="cpu").encode(TEXTS, convert_to_tensor=True)
    assert_same(torch.tensor([each.embedding for each in reply.data]), expected, 1e-4)


@pytest.mark.slow
@pytest.mark.real_checkpoint
def test_a_cross_encoder_reranks():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    with serve(name, "--dtype", "float32") as server:
        body = {"model": name, "query": QUESTION, "documents": TEXTS}
        results = requests.post(f"{server.wait().address}/v1/rerank", json=body, timeout=300).json()["results"]
    pairs = transformers.AutoTokenizer.from_pretrained(name)([QUESTION] * 3, TEXTS, padding=True, return_tensors="pt")
    expected = transformers.AutoModelForSequenceClassification.from_pretrained(name)(**pairs).logits.detach().flatten()
    assert [each["index"] for each in results] == expected.argsort(descending=True).tolist()
    assert_same(torch.tensor([each["relevance_score"] for each in results]), expected.sort(descending=True)[0], 1e-3)
