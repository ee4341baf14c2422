"""Tensors larger than one buffer, which a low TORCHWICK_BUFFER_LIMIT makes cheap to try."""

import pytest

from tests.support.children import in_small_buffers


def test_ops_read_and_write_across_the_seams():
    in_small_buffers("""
        import torch, torch.nn.functional as F, torchwick
        from tests.support.helpers import assert_same, check
        table, ids = torch.randn(9001, 72), torch.arange(9001).flip(0)[::7]
        assert table.nbytes > 2 * torch.webgpu.get_device_properties().max_buffer_bytes
        assert_same(table.to("webgpu"), table, 0)
        check(F.embedding, ids, table)
        check(F.linear, torch.randn(1, 72), table)
        check(F.linear, torch.randn(40, 72), table)
        check(lambda table, ids: table.index_fill_(0, ids, 3).mul_(2)[1:].sum(1), table, ids)
        check(lambda table: table.half().flip(0), table)
    """)


@pytest.mark.parametrize("quantize", [None, "q8_0"])
@pytest.mark.slow_except("q8_0")
def test_a_model_with_a_larger_embedding(tmp_path, quantize):
    in_small_buffers(f"""
        import torch, torchwick
        from tests.support.helpers import assert_same, tiny_model
        model = tiny_model("Qwen3", vocab_size=17000, tie_word_embeddings=True)
        model.save_pretrained({str(tmp_path)!r})
        prompt, options = torch.tensor([[16999, 1, 3840, 3839, 9000]]), dict(max_new_tokens=6, do_sample=False)
        loaded = torchwick.load({str(tmp_path)!r}, quantize={quantize!r})
        model.load_state_dict({{name: weight.cpu() for name, weight in loaded.state_dict().items()}})
        expected = model.generate(prompt, **options)
        for each in (loaded, torchwick.optimize(model)):
            assert_same(each.generate(prompt.to("webgpu"), **options), expected)
    """)


def test_convolutions_are_cut_with_their_overlap():
    in_small_buffers("""
        import torch, torch.nn.functional as F, torchwick
        from tests.support.helpers import check, with_gradients
        image, filters = torch.randn(1, 8, 301, 150), torch.randn(8, 8, 3, 3) / 8
        assert image.nbytes > torch.webgpu.get_device_properties().max_buffer_bytes
        check(with_gradients(lambda x, w: F.conv2d(x, w, stride=(2, 1), padding=1)), image, filters, tolerance=2e-3)
        check(lambda x, w: F.conv2d(x, w, dilation=2, groups=8), image, filters[:, :1])
    """)
