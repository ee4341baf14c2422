"""A server with a small cache, under good requests of many kinds, bad ones, and clients that leave."""

import collections
import functools
import http.server
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import torch
import transformers

from tests.serving.pictures import expected_tokens, for_vllm, messages, picture
from tests.serving.requests_to import data_url, greedy, prompts

REPLY, CLIENTS = 12, 24


def about(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


def test_it_fetches_no_url_and_reads_no_file(shared_server, tmp_path):
    picture(16, 16).save(tmp_path / "a.png")
    fetched = []

    class Files(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            fetched.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Files, directory=tmp_path)) as files:
        threading.Thread(target=files.serve_forever, daemon=True).start()
        for url, flag in [
            (f"http://127.0.0.1:{files.server_port}/a.png", "allowed-media-domains"),
            ((tmp_path / "a.png").as_uri(), "allowed-local-media-path"),
        ]:
            with pytest.raises(openai.APIStatusError, match=flag) as refusal:
                shared_server.chat(about(url))
            assert refusal.value.status_code < 500
        files.shutdown()
    assert not fetched


class Mixture:
    """Each kind of request is a method, which is given a random number generator."""

    def __init__(self, server, folder):
        model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
        (start,) = prompts(40)
        self.texts = prompts(*range(1, 100, 9)) + [start + each for each in prompts(2, 20, 41)]
        self.replies = greedy(model, self.texts, REPLY)
        self.chats = [messages("See ", picture(size, 16), "?") for size in (16, 32)]
        self.seen = [expected_tokens(folder, each, REPLY)[-REPLY:] for each in self.chats]
        self.server = server

    def good_text(self, draws):
        number, count = draws.randrange(len(self.texts)), draws.randint(1, REPLY)
        assert self.server.complete(self.texts[number], count).choices[0].token_ids == self.replies[number][:count]

    def good_picture(self, draws):
        number = draws.randrange(len(self.chats))
        assert self.server.chat(for_vllm(self.chats[number]), REPLY).choices[0].token_ids == self.seen[number]

    def good_sampled(self, draws):
        options = {"temperature": 1, "top_p": 0.9, "presence_penalty": 1, "logprobs": 2, "n": 2}
        reply = self.server.complete(draws.choice(self.texts), 4, **options)
        assert [len(each.token_ids) for each in reply.choices] == [4, 4]

    def leaves(self, draws):
        with self.server.complete(draws.choice(self.texts), 25, stream=True) as stream:
            next(stream)

    def refused(self, ask, *arguments, **options):
        with pytest.raises(openai.APIStatusError) as refusal:
            ask(*arguments, **options)
        assert 400 <= refusal.value.status_code < 500

    def too_long(self, draws):
        self.refused(self.server.complete, [5] * draws.randint(129, 400))

    def past_the_vocabulary(self, draws):
        token = draws.randint(260, 600)
        self.refused(
            self.server.complete, **draws.choice([{"prompt": [token]}, {"prompt": [5], "logit_bias": {token: 9}}])
        )

    def bad_schema(self, draws):
        schema = draws.choice([{"type": "nonsense"}, {"$ref": "#/nowhere"}, {"type": "string", "pattern": "("}])
        wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        self.refused(self.server.chat, [{"role": "user", "content": "Hello"}], response_format=wanted)

    def bad_picture(self, draws):
        whole = data_url(picture(16, 16))
        url = draws.choice([whole[:102], "data:image/png;base64,AAAA", data_url(picture(900, 2))])
        self.refused(self.server.chat, about(url))

    def run(self, count, seed):
        kinds = {"good_text": 50, "good_picture": 5, "good_sampled": 10, "leaves": 15}
        kinds |= dict.fromkeys(["too_long", "past_the_vocabulary", "bad_schema", "bad_picture"], 5)
        chosen = random.Random(seed).choices(list(kinds), list(kinds.values()), k=count)
        with ThreadPoolExecutor(CLIENTS) as clients:
            list(clients.map(lambda kind, number: getattr(self, kind)(random.Random(number)), chosen, range(count)))
        for _ in range(100):
            if self.server.metric("num_requests_running") == 0:
                break
            time.sleep(0.1)
        return collections.Counter(chosen)

    def memory(self):
        """On the device, and of the engine's process."""
        (rank,) = self.server.ranks()
        return rank["memory"], psutil.Process(rank["pid"]).memory_info().rss


@pytest.mark.parametrize("count", [150, pytest.param(2000, marks=pytest.mark.slow)])
def test_no_good_request_fails_or_changes_and_memory_is_flat(shared_server, hybrid_folder, count):
    torch.manual_seed(0)
    server, preemptions = shared_server, shared_server.metric("num_preemptions_total")
    mixture = Mixture(server, hybrid_folder)
    counts = mixture.run(count // 2, seed=0)
    before = mixture.memory()
    counts += mixture.run(count // 2, seed=1)
    after = mixture.memory()
    print(
        dict(counts),
        before,
        after,
        {name: server.metric(f"{name}_total") for name in ("num_preemptions", "prefix_cache_hits")},
    )
    assert server.metric("num_preemptions_total") > preemptions
    assert server.metric("kv_cache_usage_perc") == 0
    assert after[0] - before[0] < 2**16
    assert after[1] - before[1] < 2**26
